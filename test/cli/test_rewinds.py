"""--rewind-on-spike."""

import json

import pytest

from program import resume

RUN = "--steps 30 --checkpoint-every 5 --eval-every 0"


def test_a_spike_does_lasting_harm_without_a_rewind(train):
    losses = train(f"{RUN} --inject spike@18").column("loss")
    assert min(losses[17:]) > 2 * losses[16]


@pytest.mark.parametrize("order", ["random", "sequential"])
def test_it_goes_back_and_takes_other_batches(train, order):
    clean = train(f"{RUN} --data-order {order} --rewind-on-spike")
    run = train(f"{RUN} --data-order {order} --rewind-on-spike --inject spike@18 --json")
    assert clean.events("rewind") == []
    (event,) = run.events("rewind")
    assert (event["step"], event["level"]) == (18, "info") and "back to step 15" in event["message"]
    assert run.column("step") == list(range(1, 31))
    assert run.column("loss")[:15] == clean.column("loss")[:15]
    assert run.log[15]["loss"] != clean.log[15]["loss"]
    assert max(run.column("loss")[15:]) < run.log[0]["loss"]
    assert json.loads(run.stdout)["steps"] == 30
    undone = [json.loads(line) for line in (run.out / "undone.jsonl").read_text().splitlines()]
    assert [line["step"] for line in undone] == [16, 17, 18]


@pytest.mark.parametrize(("spike", "target"), [(16, 10), (17, 15), (2, 0), (30, 25)])
def test_a_checkpoint_is_good_only_once_its_weights_gave_a_good_loss(train, spike, target):
    (event,) = train(f"{RUN} --rewind-on-spike --checkpoint-keep 1 --inject spike@{spike}").events("rewind")
    assert f"back to step {target}," in event["message"]


def test_the_learning_rate_falls_and_the_rewinds_run_out(train):
    flags = f"{RUN} --rewind-on-spike --rewind-lr-factor 0.5 --inject spike@8,9,23"
    assert train(flags).column("lr") == [3e-3] * 5 + [3e-3 / 4] * 15 + [3e-3 / 8] * 10
    stopped = train(f"{flags} --max-rewinds 2", status=3)
    assert "rewinds are used up" in stopped.stderr
    assert stopped.json("run.json")["about"]["ended"] == "stopped"
    assert resume(stopped, "--max-rewinds 3").outcome == train(flags).outcome


def test_a_loss_that_stays_non_finite_is_rewound(train):
    flags = "--recipe fp16 --lr 1e4 --steps 8 --checkpoint-every 1 --rewind-on-spike --rewind-lr-factor 1e-7"
    run = train(flags)
    (event,) = run.events("rewind")
    assert event["step"] == 4 and "stays at" in event["message"] and "back to step 0," in event["message"]
    assert run.log[-1]["loss"] < run.log[0]["loss"]


def test_a_resumed_run_remembers_its_rewinds(train):
    flags = f"{RUN} --recipe fp8 --rewind-on-spike --rewind-lr-factor 0.7 --inject spike@8,24"
    assert resume(train(f"{flags} --steps 10"), "--steps 30").outcome == train(flags).outcome
