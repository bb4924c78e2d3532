"""A comparison's floor, intervals, curves, benchmark scores and forecast of a campaign."""

import csv
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from flowgen import Generator, InputError
from flowgen.attention.plugged import ReversedAttention
from flowgen.workflows.compare.curves import curves
from flowgen.workflows.compare.scores import VIEWS, Scores, _dimensions, vbench_total
from tests.support import PROMPT

TINY = {"frames": 17, "steps": 8, "width": 32, "height": 32}
FOLDERS = {"none": "none", "flowcache": "flowcache", "flowcache-fast": "flowcache-fast"}


def write_vbench(path, folder, scores):
    videos = [{"video_path": f"{folder}/a cat-0.mp4", "video_results": 1.0}]
    Path(path).write_text(json.dumps({name: [score, videos] for name, score in scores.items()}))
    return Path(path)


def write_physics(path):
    """Each overlap is half, a quarter or three quarters of a second take's."""
    cells = {
        "spatiotemporal_iou_v1": "[0.1, np.float64(0.3)]",
        "variance_spatiotemporal_iou": "[0.4, 0.4]",
        "spatial_iou_v1": 0.2,
        "variance_spatial": 0.8,
        "weighted_spatial_iou_v1": 0.3,
        "variance_weighted_spatial": 0.4,
        "v1_mse": "[0.03, 3e-2]",
        "variance_mse": "[0.01, 0.01]",
    }
    row = {f"{name}_{view}": value for name, value in cells.items() for view in VIEWS}
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    return Path(path)


def test_scores_go_to_their_rows():
    best = dict.fromkeys(_dimensions(), 1.0) | {"motion_smoothness": 0.9975, "scene": 0.8222}
    best |= {"appearance_style": 0.2855, "temporal_style": 0.364, "overall_consistency": 0.364}
    assert vbench_total(best) == pytest.approx(100)
    assert vbench_total(best | {"dynamic_degree": 0}) == pytest.approx(100 - 80 * 0.5 / 6.5)
    write_vbench("a_eval_results.json", r"C:\out\videos\none", best)
    write_vbench("b_eval_results.json", "out/videos/flowcache", {"color": 0.5})
    write_physics("copy-of-flowcache-fast.csv")
    scores = Scores([Path()], FOLDERS)
    assert scores.of("none")["vbench"] == pytest.approx(100)
    assert scores.of("flowcache") == {
        "vbench": None,
        "vbench_dimensions": {"color": 0.5},
        "physics_iq": None,
    }
    assert scores.of("flowcache-fast")["physics_iq"] == pytest.approx(48)
    assert "lacks 15 of the dimensions" in next(scores.warnings())


def test_scores_that_cannot_be_placed_are_refused():
    twice = [write_vbench(f"{n}.json", "videos/none", {"color": 1}) for n in "ab"]
    Path("notes.csv").write_text("prompt\na fox\n")
    for files, message in [
        (twice, "both have color of none"),
        ([write_physics("other.csv")], "none of this comparison's rows"),
        ([Path("notes.csv")], "is not a result"),
        ([Path("missing")], "has no result"),
    ]:
        with pytest.raises(InputError, match=message):
            Scores(files, FOLDERS)


def test_a_table_has_the_floor_scores_and_no_misleading_figures(generator):
    scores = write_physics("flowcache-slow.csv")
    result = generator.compare(
        [PROMPT, "a blue square"], ["flowcache", "teacache"], "out", scores=scores, **TINY
    )
    reference, first, *_ = rows = result["rows"]
    assert reference["floor_psnr"] > 80
    assert first["physics_iq"] == pytest.approx(48)
    for row in rows[1:]:
        low, high = row["faster_interval"]
        assert 0 < low <= high and low * high == pytest.approx(row["faster"] ** 2)
    latex = Path("out/compare.tex").read_text()
    body = [line.partition(" & ")[0] for line in latex.splitlines() if " & " in line]
    assert len(body) == len({*body}) and not re.search(r"\de-\d", latex)
    assert "floor " in latex and "over the whole video" in latex and "Physics-IQ" in latex


def test_the_kernel_of_the_floor_reverses_keys_and_values():
    queries, keys, values = torch.arange(3 * 8 * 5 * 2).view(3, 1, 8, 5, 2)
    call = SimpleNamespace(exact=lambda *given: torch.cat(given, dim=-1))
    output, _ = ReversedAttention().attend(queries, keys, values, call)
    assert output.equal(torch.cat([queries, keys.flip(2), values.flip(2)], dim=-1))


def test_the_floor_shows_the_error_of_its_kernel(generator, monkeypatch):
    """In so small a video, true rounding changes no pixel on some CPUs, so the error is added."""
    attend = ReversedAttention.attend

    def coarser(*arguments):
        output, flops = attend(*arguments)
        return 1.01 * output, flops

    monkeypatch.setattr(ReversedAttention, "attend", coarser)
    reference, _ = generator.compare(PROMPT, ["flowcache"], "out", rivals=False, **TINY)["rows"]
    assert 30 < reference["floor_psnr"] < 80 and reference["floor_ssim"] < 1


def test_a_curve_never_joins_rows_of_two_references(generator):
    sweep = {"steps": [4, 6], "cache.threshold": [0.1, 0.5]}
    options = TINY | {"steps": None, "rivals": False, "floor": False}
    rows = generator.compare(PROMPT, ["flowcache"], "out", sweep=sweep, **options)["rows"]
    for along in sweep:
        found = curves(rows, along, by_reference=True).values()
        assert all(len({row["reference"] for row in own}) == 1 for own in found)
    assert [len(own) for own in curves(rows, "cache.threshold", True).values()] == [2, 2]
    assert "The sweep of cache.threshold" in Path("out/compare.html").read_text("utf-8")


def test_a_campaign_is_forecast_for_a_card_at_the_speedup():
    Path("prompts.txt").write_text("a fox\na candle\n")
    generator, options = Generator("magi"), {"dry_run": True, "card": "h100", "frames": 48}
    plain, fast = (
        generator.batch("prompts.txt", "out", **own, **options)["campaign"]
        for own in ({"policy": "none"}, {"policy": "flowcache", "speedup": 2})
    )
    assert plain["videos"] == 2 and 0 < fast["hours"][1] < plain["hours"][1]
    assert fast["pflops"] == pytest.approx([plain["pflops"][0] / 2] * 2, rel=0.1)
    assert 10 < plain["needs_gb"] < 80 and plain["disk_gb"] > 0
    compared = generator.compare(Path("prompts.txt"), ["flowcache"], "table", speedup=2, **options)
    assert compared["campaign"]["videos"] == 8  # with the rivals and the floors
    assert not Path("out").exists() and not Path("table").exists()


def test_a_policy_of_ones_own_joins_the_papers():
    options = {"papers": True, "dry_run": True, "card": "h100"}
    assert "auto" in json.dumps(Generator("magi").compare(PROMPT, ["auto"], "out", **options))


def test_no_lead_is_given_over_a_rival_that_is_the_reference_itself(generator):
    result = generator.compare(PROMPT, ["none"], "out", kv_bits=8, **TINY | {"frames": 37})
    _, rounded, rival = result["rows"]
    assert rival["psnr"] == 100 and rounded["psnr"] < 100
    assert rounded["psnr_over_rival"] is None and rounded["ssim_over_rival"] is None
    assert "Over rival" not in Path("out/compare.md").read_text().partition("\n")[0]
