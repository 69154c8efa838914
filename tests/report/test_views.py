import json
from html.parser import HTMLParser

import pytest
from helpers import indrnn, indrnn_args
from reported import MARKUP, profiled, verified

import cliffless
from cliffless.report import document, page, roofline, terminal
from cliffless.report.excerpts import code_at

pytestmark = pytest.mark.any_jax


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    return verified(tmp_path_factory.mktemp("model"))


def test_names_and_source_stay_text(outcome, tmp_path):
    outcome.report.save(tmp_path / "report.html")
    saved = (tmp_path / "report.html").read_text("utf-8")
    for html in (saved, outcome._repr_html_(), outcome.report._repr_html_()):
        parsed = Parsed(html)
        assert parsed.tags.isdisjoint({"img", "script", "link"})
        assert parsed.attributes.isdisjoint({"src", "href", "onerror", "onclick"})
        assert f"{MARKUP}\\x1b" in parsed.text
        assert f"# {MARKUP}" in parsed.text
        for heading in ("Cliffs", "Where the first call's time went", "Source line", "Roofline"):
            assert heading in parsed.text
    assert "\x1b" not in str(outcome)
    assert "The results match." in outcome._repr_html_()


def test_json(outcome, tmp_path):
    outcome.report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved == outcome.report.to_dict()
    declined, applied, _ = saved["findings"]
    assert (applied["kind"], applied["applied"], applied["advice"]) == ("kernel", True, "")
    assert declined["code"] == "return jnp.sort(y.ravel())"
    assert declined["detail"] == f"{declined['reason']}; {declined['advice']}"
    assert saved["programs"][0]["cost"]["flops"] > 2 * 1024 * 64 * 64


def test_a_wrong_name_overwrites_nothing(outcome, tmp_path):
    (tmp_path / "model.py").write_text("kept")
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        outcome.report.save(tmp_path / "model.py")
    assert (tmp_path / "model.py").read_text() == "kept"


def test_explain_displays_without_compiling():
    text = Parsed(cliffless.explain(indrnn)(*indrnn_args())._repr_html_()).text
    assert "reroll applied" in text
    assert "tracing" in text
    assert "Roofline" not in text
    assert "No findings" in cliffless.Report()._repr_html_()


def test_a_failure_gives_no_advice():
    finding = cliffless.Finding.failure("kernel", "model.py:1", ValueError("one; two"))
    assert (finding.reason, finding.advice) == ("it failed (ValueError: one, two)", "")
    assert finding.cause == "failure"


@pytest.mark.parametrize(
    ("kind", "roof"),
    [
        ("NVIDIA H100 80GB HBM3", "the h100 data sheet"),
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU v5", "tpu-v5p"),
        ("tpu-v6e", "tpu-v6e"),
        ("cpu", "this CPU"),
        ("Radeon", "not known"),
    ],
)
def test_points_stand_on_the_devices_roof_inside_the_frame(kind, roof):
    plot = roofline.plot(kind, {"1": 1e-3, "2": 1.1e-3, "3": 1e5, "4": 0})
    assert roof in plot.caption
    assert [point.label for point in plot.points] == ["1, 2", "3"]
    low, high = plot.points
    assert low.y > high.y == plot.roof[-1].y
    for mark in (*plot.points, *plot.roof):
        assert roofline.LEFT <= mark.x <= roofline.RIGHT
        assert roofline.TOP <= mark.y <= roofline.BOTTOM


def test_every_view_counts_a_rewrite_once_for_each_program():
    shared = cliffless.Finding("kernel", True, "model.py:1", "it is a kernel")
    own = cliffless.Finding("reroll", True, "model.py:1", "it is a scan")
    stages = dict.fromkeys(document.STAGES, 0.1)
    reports = [
        cliffless.Report(findings, name=name, stages=stages)
        for name, findings in (("train", (shared, own)), ("evaluate", (shared,)))
    ]
    saved, text = document.of("run", reports), "\n".join(terminal.summary_lines(reports))
    html = Parsed(page.fragment(saved)).text
    assert len(saved["findings"]) == 3
    assert "3 rewrites applied" in text
    assert "Rewrites applied: 3." in html
    assert text.count("it is a kernel (in 2 programs)") == 1
    assert html.count("it is a kernel (in 2 programs)") == 1


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("    return solve(", "return solve(...)"),
        ("y = f(x, [1, 2,  # two)", "y = f(x, [1, 2, ...])"),
        ("y = f('(')  # (", "y = f('(')  # ("),
        (").ys", ").ys"),
        ("y = f(" + "x, " * 99 + ")", "y = f(" + "x, " * 65 + "...)"),
    ],
    ids=lambda text: text[:20],
)
def test_a_quoted_line_leaves_no_bracket_open(line, shown, tmp_path):
    (tmp_path / "model.py").write_text(f"{line}\n")
    assert code_at(f"{tmp_path / 'model.py'}:1") == shown


def test_a_profile_is_in_every_view_and_stays_text(tmp_path):
    profile = profiled(tmp_path)
    parsed, text = Parsed(profile._repr_html_()), str(profile)
    assert parsed.tags.isdisjoint({"img", "script", "link"})
    assert parsed.attributes.isdisjoint({"src", "href", "onerror", "onclick"})
    assert "\x1b" not in text
    for view in (parsed.text, text):
        for words in ("possible cliff", "4,096 matrices of 4×4", "by model FLOPs", f"# {MARKUP}"):
            assert words in view
    assert "kernel applied" not in text
    assert "1 minor finding " in text

    profile.save(tmp_path / "profile.json")
    saved = json.loads((tmp_path / "profile.json").read_text())
    assert saved == profile.to_dict()
    assert [finding["minor"] for finding in saved["findings"]] == [True]
    figures = saved["programs"][0]["profile"]
    assert (figures["seconds"], figures["utilisation"]) == (profile.seconds, profile.utilisation)
    (slow,) = (line for line in figures["lines"] if "svd" in line["code"])
    assert slow["cliff"]["cause"] == "tiny_matrices"


def test_measured_points_lie_at_their_speeds_inside_the_frame():
    peak = cliffless.Peak(1e11, 1e10, "float32", "measured")
    plot = roofline.measured(peak, {"1": (100, 1e11), "2": (100, 1e3), "3": (0, 0)})
    on_the_roof, far_below = plot.points
    assert (on_the_roof.x, on_the_roof.y) == (far_below.x, plot.roof[-1].y)
    assert on_the_roof.y < far_below.y < roofline.BOTTOM
