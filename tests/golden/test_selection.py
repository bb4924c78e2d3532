"""The keys that compression keeps, against the authors' code."""

import json

import pytest
from safetensors.torch import load_file

from flowgen.attention import compression
from flowgen.config.schema import KVSettings
from tests.support import assert_close

GRANULARITIES = {1: "token", 50: "token", 20: "frame", 60: "chunk"}


@pytest.fixture(scope="module")
def data(golden, device):
    tensors = load_file(golden / "caching/kv_selection.safetensors", device=str(device))
    for model, heads in (("skyreels", 3), ("magi", 2)):
        tensors[f"{model}.q"] = tensors[f"{model}.q"].unflatten(1, (heads, -1))
    inputs = (".q", ".k", ".k_round2")
    return {name: t.transpose(0, 1) if name.endswith(inputs) else t for name, t in tensors.items()}


@pytest.mark.parametrize("logits", [compression.MAX_LOGITS, 7000], ids=["at once", "in slices"])
def test_scores_and_survivors(golden, data, monkeypatch, logits):
    monkeypatch.setattr(compression, "MAX_LOGITS", logits)
    assert_close(
        compression.importance(data["magi.q"], data["magi.k"]), data["magi.importance"], 1e-8
    )
    for model in ("skyreels", "magi"):
        assert_close(compression.redundancy(data[f"{model}.k"]), data[f"{model}.redundancy"], 1e-8)

    cases = json.loads((golden / "caching/settings.json").read_bytes())["kv_selection"]["cases"]
    assert len(cases) == 14
    for name, case in cases.items():
        settings = KVSettings(
            key_granularity=GRANULARITIES[case["group"]],
            query_granularity=GRANULARITIES[case["queries"]],
            mix_lambda=case["mix_lambda"],
        )
        queries, keys = data[case["q"]][:, -settings.queries(60, 20) :], data[case["k"]]
        scores = compression.scores(queries, keys, settings.mix_lambda, case["group"])
        shift = scores.amin(1, keepdim=True) if case["shifted"] else 0
        assert_close(scores - shift, data[f"{name}.score"], 1e-8)
        kept = compression.survivors(settings, queries, keys, case["budget"], 20, 60)
        assert kept.sort().values.tolist() == data[f"{name}.kept"].sort().values.tolist()
        if case["smallest_gap_among_kept"] > 1e-7:
            assert kept.tolist() == data[f"{name}.kept"].tolist()
