// An alarm is what a failing run says and records: the cause, the tensor and the remedy.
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
    ALARM_PLATEAU,
    ALARM_UPDATE_ERROR,
    ALARM_KINDS,
} AlarmKind;

typedef struct {
    AlarmKind kind;
    int64_t step;
    double value; // the measured figure, whose meaning depends on the kind
    char tensor[64], message[320], remedy[360];
} Alarm;

// These are in the order in which they were raised.
typedef struct {
    Alarm items[ALARM_KINDS];
    int count;
} Alarms;

bool alarms_have(const Alarms *, AlarmKind);
// Does nothing if there is already an alarm of that kind.
void alarms_add(Alarms *, const Alarm *);

const char *alarm_kind_name(AlarmKind);
cJSON *alarm_to_json(const Alarm *);
cJSON *alarms_to_json(const Alarms *);
// Returns false for an event that is no alarm.
bool alarm_from_json(Alarm *, const cJSON *event);

typedef struct {
    char text[sizeof(Alarm) + 96];
} AlarmLine;
AlarmLine alarm_line(const Alarm *);
