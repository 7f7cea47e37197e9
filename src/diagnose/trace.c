#include "src/diagnose/trace.h"

#include "src/base/format_names.h"
#include "src/diagnose/probe.h"
#include "src/ranks/ranks.h"

bool trace_is_due(const Settings *s, int64_t step) {
    return s->trace_every > 0 && (step == 1 || step % s->trace_every == 0);
}

static cJSON *histogram_to_json(const HistogramBin *histogram) {
    cJSON *json = cJSON_CreateObject();
    for (int b = 0; b < HISTOGRAM_BINS; b++) {
        char exponent[16];
        snprintf(exponent, sizeof exponent, "%d", b - F32_BIAS);
        if (histogram[b].count) cJSON_AddNumberToObject(json, exponent, (double)histogram[b].count);
    }
    return json;
}

// Six digits, which keep the file short.
static void add_figure(cJSON *line, const char *key, double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.6g", value);
    cJSON_AddRawToObject(line, key, isfinite(value) ? digits : "null");
}

// The shares are those of the site's last rounding, which follows the first in the list if there is a second.
static cJSON *describe_site(const Probe *p, const Trainer *t, int64_t step, int64_t index) {
    const Site *site = &t->model.sites[index];
    const int64_t last = index + (index + 1 < t->model.state.site_count && site[1].second);
    const SiteState *first = &p->sites[index], *cast = &p->sites[last];
    const double passes = first->of_parameter ? 1 : (double)(t->parts * ranks.count);
    const double values = site->per_token * (double)t->batch_tokens + site->per_pass * passes,
                 nonzero = fmax(1, (double)cast->counts.nonzero);
    cJSON *line = cJSON_CreateObject();
    cJSON_AddNumberToObject(line, "step", (double)step);
    cJSON_AddStringToObject(line, "tensor", site->name);
    cJSON_AddNumberToObject(line, "layer", site_layer(site) >= 0 ? (double)site_layer(site) : NAN);
    cJSON_AddStringToObject(line, "format", format_name(cast->format).text);
    cJSON_AddNumberToObject(line, "count", values);
    cJSON_AddNumberToObject(line, "nonfinite", (double)first->counts.nonfinite);
    add_figure(line, "amax", float_from_bits(first->counts.amax_bits));
    add_figure(line, "rms", sqrt(histogram_sum_of_squares(p->histograms[index]) / values));
    cJSON_AddNumberToObject(line, "loss_scale", first->of_gradient ? p->loss_scale : 1);
    add_figure(line, "scale", cast->has_blocks ? NAN : p->scales[last]);
    add_figure(line, "flushed", (double)cast->counts.flushed / nonzero);
    add_figure(line, "subnormal", (double)cast->counts.subnormal / nonzero);
    add_figure(line, "saturated", (double)cast->counts.overflowed / nonzero);
    cJSON_AddItemToObject(line, "histogram", histogram_to_json(p->histograms[index]));
    return line;
}

static bool write_sites(const Probe *p, const Trainer *t, Journal *journal, int64_t step, Error *error) {
    for (int64_t i = 0; i < t->model.state.site_count; i++)
        if (!t->model.sites[i].second && !journal_trace(journal, describe_site(p, t, step, i), error))
            return false;
    return true;
}

bool trace_step(Trainer *t, Journal *journal, int64_t step, Error *error) {
    Probe probe;
    const bool traced =
        probe_run(&probe, t, (ProbeOptions){.step = step, .wide = true, .histograms = true}, error) &&
        ON_FIRST_RANK(write_sites(&probe, t, journal, step, error), error);
    probe_free(&probe);
    return traced;
}
