// The table of parameters and sites, and what recipes make of it.
#include <stdlib.h>

#include "src/model/model.h"
#include "test/unit.h"

static Backend *cpu;

static ModelConfig model_with(HeadKind head, bool qk_norm) {
    ModelConfig c = config_default();
    c.layers = 3;
    c.heads = 2;
    c.width = 8;
    c.context = 4;
    c.positions = 6;
    c.vocab = 11;
    c.head = head;
    c.qk_norm = qk_norm;
    assert_true(config_complete(&c, &(Error){0}));
    return c;
}

static const Recipe *recipe_of(const char *json) {
    const Recipe *recipe = NULL;
    Error error;
    if (!recipe_from_json(&recipe, cJSON_Parse(json), "test.json", &error)) fail_msg("%s", error.message);
    return recipe;
}

TEST(parameters_lie_back_to_back_in_the_order_of_the_walk) {
    for (HeadKind head = HEAD_OWN; head <= HEAD_TIED; head++) {
        const ModelConfig config = model_with(head, false);
        int64_t offset = 0, index = 0;
        for (Parameter p = {0}; parameter_next(&p, &config); index++) {
            assert_int_equal(p.offset, offset);
            assert_int_equal(p.index, index);
            offset += parameter_size(&p);
        }
        assert_int_equal(parameter_total(&config), offset);
        assert_int_equal(parameter_tensors(&config), index);
        assert_int_equal(index, 2 + 3 * 12 + 2 + (head == HEAD_OWN) + (head != HEAD_TIED));
    }
}

static void check_names(ModelConfig config, int64_t count) {
    const SiteList sites = model_list_sites(&config, cpu);
    assert_int_equal(sites.count, count);
    for (int64_t i = 0; i < sites.count; i++) {
        assert_non_null(tensor_operation(sites.ids[i], &config));
        for (int64_t k = 0; k < i; k++)
            assert_string_not_equal(tensor_name(sites.ids[i]).text, tensor_name(sites.ids[k]).text);
    }
    free(sites.ids);
}

TEST(every_site_has_a_name_of_its_own_and_an_operation_to_blame) {
    // A linear layer has 9 sites, a norm 2, the QK norm 2 and attention 4.
    check_names(model_with(HEAD_OWN, true), 3 * (4 * 9 + 2 * 2 + 2 + 4) + 2 + 9);
    // Without a bias it has 7. The rotation and SiLU have 2 each, and each of Qwen3's norms and the angles 1.
    ModelConfig qwen3 = model_with(HEAD_TIED, false);
    qwen3.arch = ARCH_QWEN3;
    check_names(qwen3, 1 + 3 * (7 * 7 + 2 * 2 + 2 + 2 + 4 + 2) + 2 + 7);
}

TEST(fp8_casts_the_three_operands_of_every_linear_layer_in_the_blocks_and_nothing_else) {
    const ModelConfig config = model_with(HEAD_OWN, true);
    const SiteList sites = model_list_sites(&config, cpu);
    int cast = 0;
    for (const TensorId *id = sites.ids; id < sites.ids + sites.count; id++) {
        const SiteFormats f = recipe_site(recipe_from_name("fp8"), &config, *id);
        if (!f.cast_for) continue;
        assert_true(MODULES[id->module.id].kind == KIND_LINEAR && id->module.layer != NO_LAYER);
        for (MatmulKind matmul = 1; matmul < ALL_MATMULS; matmul *= 2)
            if (matmul & tensor_read_by(*id))
                assert_int_equal(site_cast(&f, matmul)->format,
                                 id->role == ROLE_GRAD_OUTPUT ? FORMAT_E5M2 : FORMAT_E4M3);
        cast++;
    }
    assert_int_equal(cast, 3 * 4 * 3);
    free(sites.ids);
}

TEST(a_later_rule_wins_and_a_pattern_can_count_layers_from_the_end) {
    const ModelConfig config = model_with(HEAD_OWN, false);
    const Recipe *recipe =
        recipe_of("{\"base\": \"fp8\", \"rules\": [{\"sites\": \"h.-1.*\", \"recipe\": \"fp16\"}]}");
    const SiteFormats last = recipe_site(recipe, &config, (TensorId){{MODULE_FC, 2}, ROLE_INPUT});
    const SiteFormats before = recipe_site(recipe, &config, (TensorId){{MODULE_FC, 1}, ROLE_INPUT});
    assert_true(last.stored == FORMAT_FP16 && !last.cast_for);
    assert_true(before.stored == FORMAT_BF16 && before.cast_for == (MATMUL_FORWARD | MATMUL_GRAD_WEIGHT));
}

static bool accepts(const char *sites, ModelConfig config) {
    char json[128];
    snprintf(json, sizeof json, "{\"rules\": [{\"sites\": \"%s\", \"format\": \"bf16\"}]}", sites);
    Error error;
    return model_check_recipe(&config, recipe_of(json), FOR_NEW_RUN, cpu, &error);
}

TEST(a_rule_needs_a_site_that_this_very_model_has) {
    assert_true(accepts("lm_head.bias", model_with(HEAD_OWN, false)));
    assert_false(accepts("lm_head.bias", model_with(HEAD_NO_BIAS, false)));
    assert_false(accepts("lm_head.grad_bias", model_with(HEAD_TIED, false)));
    assert_true(accepts("lm_head.weight", model_with(HEAD_TIED, false)));
    assert_true(accepts("*.qk_norm.output", model_with(HEAD_OWN, true)));
    assert_false(accepts("*.qk_norm.output", model_with(HEAD_OWN, false)));
    assert_false(accepts("h.3.*", model_with(HEAD_OWN, false)));
}

int main(void) {
    Error error;
    if (!cpu_backend_open(&cpu, "auto", 1, &error)) return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parameters_lie_back_to_back_in_the_order_of_the_walk),
        cmocka_unit_test(every_site_has_a_name_of_its_own_and_an_operation_to_blame),
        cmocka_unit_test(fp8_casts_the_three_operands_of_every_linear_layer_in_the_blocks_and_nothing_else),
        cmocka_unit_test(a_later_rule_wins_and_a_pattern_can_count_layers_from_the_end),
        cmocka_unit_test(a_rule_needs_a_site_that_this_very_model_has),
    };
    const int failures = cmocka_run_group_tests_name("sites", tests, NULL, NULL);
    cpu->close(cpu);
    return failures;
}
