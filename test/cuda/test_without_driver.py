"""The real CUDA build, where it finds no GPU."""

import os

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def test_it_trains_on_the_cpu_and_cuda_says_why_not(train):
    assert train(env=NO_GPU).json("run.json")["about"]["device"] == "cpu"
    refusal = train("--device cuda", status=1, env=NO_GPU)
    assert refusal.stderr.startswith("train_gpt: no usable GPU: ")
    assert not refusal.out.exists()
