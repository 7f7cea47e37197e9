// What a run says when it is failing: the cause, the tensor and the remedy. docs/diagnosis.md has the rules.
#pragma once

#include "src/base/json.h"

typedef enum {
    ALARM_UNDERFLOW,
    ALARM_OVERFLOW_FORWARD,
    ALARM_OVERFLOW_BACKWARD,
    ALARM_SCALE_COLLAPSE,
    ALARM_SATURATION,
    ALARM_STAGNATION,
    ALARM_OPTIMIZER_UNDERFLOW,
    ALARM_SPIKE,
    ALARM_KINDS,
} AlarmKind;

typedef struct {
    AlarmKind kind;
    int64_t step;
    double value; // the measured figure; its meaning goes with the kind
    char tensor[64], message[320], remedy[256];
} Alarm;

// In the order in which they were raised, and each kind once.
typedef struct {
    Alarm items[ALARM_KINDS];
    int count;
} Alarms;

bool alarms_have(const Alarms *, AlarmKind);
void alarms_add(Alarms *, const Alarm *);

const char *alarm_kind_name(AlarmKind);
cJSON *alarm_to_json(const Alarm *);
cJSON *alarms_to_json(const Alarms *);
// False for any other event.
bool alarm_from_json(Alarm *, const cJSON *event);

typedef struct {
    char text[sizeof(Alarm) + 96];
} AlarmLine;
AlarmLine alarm_line(const Alarm *);
