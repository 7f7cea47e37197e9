// A survey measures the tensors of any safetensors file, and finds what would harm their model's training.
// docs/inspect.md describes it, and the file that scripts/ampc_record.py records.
#pragma once

#include "kernels/backend.h"
#include "src/base/choice.h"
#include "src/storage/safetensors.h"

enum { MAX_SCHEMES = 32 };

// A scheme is a cast that every tensor goes through: a plain format, or a recipe's format with its scales.
typedef struct {
    char name[48];
    OperandFormat how;
} Scheme;

typedef struct {
    Scheme items[MAX_SCHEMES];
    int count;
    unsigned features; // those that any of their recipes has
} Schemes;

// The counts are of values, and `errors` and `squares` are sums of squares.
typedef struct {
    double nonzero, flushed, saturated, errors, squares;
} Damage;

static inline double share_of(double part, double whole) { return whole > 0 ? part / whole : 0; }
static inline double damage_error(const Damage *d) { return sqrt(share_of(d->errors, d->squares)); }

static inline void damage_add(Damage *sum, const Damage *part, double times) {
    sum->nonzero += times * part->nonzero;
    sum->flushed += times * part->flushed;
    sum->saturated += times * part->saturated;
    sum->errors += times * part->errors;
    sum->squares += times * part->squares;
}

typedef enum {
    USE_WEIGHT,
    USE_ACTIVATION,
    USE_ACTIVATION_GRADIENT,
    USE_WEIGHT_GRADIENT,
    USE_ADAM_M,
    USE_ADAM_V,
    USE_STATE, // buffers, and whatever else an optimizer keeps
    USES
} Use;
extern const Choice USE_NAMES[];

// This is how Adam updates one weight tensor.
typedef struct {
    AdamRule rule;
    double lr;            // NaN if it is not known
    int64_t updates;      // 0 if it is not known; the moments are then taken to have no bias
    Format weight_format; // This is what the update is rounded to, and fp32 if it is compensated.
    Format moment_format;
} AdamSetup;

// Each counts the weights of a tensor for which something holds.
typedef enum {
    WITH_GRADIENT, // A moment is not zero.
    ZERO_MOMENT,   // The second moment is zero, and the first is not.
    SWAMPED,       // The root of the second moment is below epsilon, and not zero.
    MOVING,        // The next update is not zero,
    LOST,          // and it rounds away,
    LOST_IN_BF16,  // or it would if the weight were kept in bf16.
    UPDATE_COUNTS
} UpdateCount;

typedef struct {
    double of[UPDATE_COUNTS];
    double swamped_exponents; // the sum of log2 of those roots
} Updates;

// A subject is one tensor of the file. In a recording, it may be a sample of a larger one.
typedef struct Subject Subject;
struct Subject {
    const HeaderEntry *entry;
    StoredTensor stored;
    Use use;
    int64_t order;      // A recording lists its tensors as they were computed.
    const cJSON *shape; // This, and the next three, describe the whole tensor.
    double count, amax, nonfinite;
    bool has_nan, has_whole_rows;
    double loss_scale; // the factor that its values include

    bool is_repeat;        // It comes from the repetition of a step in fp32.
    const Subject *repeat; // the same tensor in that repetition, or NULL
    const Subject *m, *v;  // a weight's moments, or NULL
    AdamSetup adam;

    HistogramBin *bins; // These are bins `first_bin` to `first_bin + bin_count - 1`. The others are empty.
    int first_bin, bin_count;
    Damage *damage;     // [schemes]
    Damage from_repeat; // what the run itself did to the values of `repeat`
    Updates updates;
};

static inline int64_t subject_size(const Subject *s) { return s->stored.rows * s->stored.cols; }
// Returns how many values of the whole tensor each stored one stands for.
static inline double subject_weight(const Subject *s) { return share_of(s->count, (double)subject_size(s)); }
// Returns the best knowledge of the tensor's values before any rounding.
static inline const Subject *subject_exact(const Subject *s) { return s->repeat ? s->repeat : s; }
static inline bool subject_is_gradient(const Subject *s) {
    return s->use == USE_ACTIVATION_GRADIENT || s->use == USE_WEIGHT_GRADIENT;
}
// A scale per row cannot be found from pieces of rows.
static inline bool scheme_applies(const Scheme *t, const Subject *s) {
    return s->has_whole_rows || t->how.scaling != SCALING_ROW;
}

typedef enum { ORIGIN_UNKNOWN, ORIGIN_RECORDING, ORIGIN_CHECKPOINT } Origin;

// A number that is NaN is left to the file.
typedef struct {
    Schemes schemes;
    double lr, epsilon, loss_scale;
    const char *isa;
    int threads;
} SurveyOptions;

typedef struct {
    const SurveyOptions *options;
    const Safetensors *file;
    Origin origin;
    cJSON *recording; // the recorder's notes, or NULL
    double loss_scale;
    Subject *subjects;
    int64_t count;
    cJSON *left_out; // the tensors that hold no floats
} Survey;

// NOLINTBEGIN(bugprone-macro-parentheses): it declares its argument
#define EACH_SUBJECT(s, survey)                                                                              \
    for (Subject *s = (survey)->subjects; s < (survey)->subjects + (survey)->count; s++)
// NOLINTEND(bugprone-macro-parentheses)

// schemes.c

// The names have commas between them. An empty list stands for all the usual ones.
bool schemes_parse(Schemes *, const char *names, ScaleRounding, Error *);

// catalog.c

// Lists the file's tensors, and works out what each is. Close the survey even if this fails.
bool survey_open(Survey *, const Safetensors *, const SurveyOptions *, Error *);
void survey_close(Survey *);

// measure.c

bool survey_measure(Survey *, Error *);

// loss_scales.c

// These are powers of two. No scale is safe if `min` is above `max`, and `suggested` is then NaN.
typedef struct {
    bool exist; // whether there is any gradient to judge by
    double min, max, suggested;
} SafeScales;

// This is what fp16 would do to a gradient at some loss scale. Only its lack of range counts.
typedef struct {
    const Subject *subject;
    Damage damage;
    double lost_mass; // the flushed values' share of the sum of the magnitudes
} Underflow;

SafeScales survey_safe_scales(const Survey *);
// Returns the gradient with the largest error, if there is one, and the largest `lost_mass` of any.
Underflow survey_worst_underflow(const Survey *, double loss_scale);

// findings.c, to_json.c and tables.c. The caller deletes the JSON.

cJSON *survey_findings(const Survey *);
cJSON *survey_to_json(const Survey *);
void survey_print(const cJSON *report);
