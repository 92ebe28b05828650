"""report.html in a real browser, and the CSV files beside it."""

import csv
import shutil

import pytest
from matplotlib.figure import Figure

from cogexp.core.config.shipping import PickConfig
from cogexp.core.results import (
    Doubt,
    FieldScore,
    Score,
    json_line,
    read_examples,
    read_result,
    write_examples,
    write_result,
)
from cogexp.core.runs import load_runs
from cogexp.flows.comparing import compare
from cogexp.report.charts import all_charts
from cogexp.report.summary import write_run_report
from tests.report.made_up import (
    calls,
    summarize,
    usual_scores,
    write_failed,
    write_run,
    write_sweep,
)

SCRIPT = "</pre></svg><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " \t=1+1"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    replies = {("Q4_K_M", "3"): SCRIPT, ("Q4_0", "20"): "a\x00b\ud800"}
    replies |= {("Q2_K", str(at)): text for at, text in enumerate(FORMULAS)}
    folder = tmp_path_factory.mktemp("sweep")
    write_sweep(folder, usual_scores(), untrained=calls(120), replies=replies)
    write_failed(folder / "12", {"optimizer.lr": 0.1, "gguf_eval.quant": "Q4_0"}, SCRIPT)
    summarize([folder], folder, PickConfig())
    return folder


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a report, and afterwards holds that it fetched, ran and complained of nothing."""
    page = browser.new_context(offline=True).new_page()
    complaints, requests, opened = [], [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(folder):
        opened.append((folder / "report.html").as_uri())
        page.goto(opened[-1])
        assert page.locator("script, img").count() == 0
        return page

    yield open_report
    assert (complaints, requests, page.evaluate("window.ran")) == ([], opened, None)
    page.close()


def test_a_sweeps_report_has_the_pick_first_and_keeps_replies_as_text(sweep, visit):
    page = visit(sweep)
    assert page.locator("h2").all_inner_texts()[:6] == [
        "Q4_K_M (lr=1e-4)",
        "Tool accuracy by setting and level",
        "Quality against size",
        "Loss curves",
        "All results",
        "Replies that quantization changed",
    ]
    assert page.locator(".path").inner_text() == str(sweep / "5" / "gguf" / "Q4_K_M.gguf")
    cells = page.locator("#heat_map text").all_text_contents()
    assert sum(cell.endswith("%") for cell in cells) == 15
    assert {"96.9%", "failed", "lr=3e-5", "Q2_K"} <= set(cells)
    assert page.locator("#results tbody tr").count() == 17
    assert page.locator("tr.bad .reason").inner_text() == SCRIPT
    assert page.locator("details[open] pre").last.inner_text() == SCRIPT
    assert "1 of 128 replies differ · 1 became wrong" in page.inner_text("details[open] summary")


def test_a_training_that_was_rewarded_draws_its_reward(tmp_path):
    folder = write_run(tmp_path, {"F16": calls(3)})
    rewards = [0.0, 0.1, 0.5, 0.9]  # far over three times the first, which a loss must not be
    lines = [{"step": at, "train/loss": 0, "train/reward": x} for at, x in enumerate(rewards, 1)]
    (folder / "metrics.jsonl").write_text("".join(map(json_line, lines)))
    charts = all_charts(compare(load_runs([folder]), PickConfig()))
    next(chart for _, chart in charts if chart.title == "Reward").paint(figure := Figure())
    (axes,) = figure.axes
    assert list(axes.lines[0].get_ydata()) == rewards and axes.get_ylim()[1] > 0.9


@pytest.mark.parametrize("width", [400, 1200])
def test_the_page_is_no_wider_than_the_window(sweep, visit, width):
    page = visit(sweep)
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_settings_stay_text_in_charts_and_tables(tmp_path, visit):
    names = ["<script>ran=1</script>", "$\\frac{$ 模型\x07"]
    for at, name in enumerate(names):
        write_run(tmp_path / str(at), {"F16": calls(at), "Q4_0": calls(9)}, {"data.subset": name})
    summarize([tmp_path], tmp_path, PickConfig())
    labels = visit(tmp_path).locator("#heat_map text").all_text_contents()
    assert {f"subset={names[0]}", "subset=$\\frac{$ 模型\\x07"} <= set(labels)


def report(folder):
    return write_run_report(compare(load_runs([folder]), PickConfig()))


def test_one_runs_report_shows_the_doctors_findings_and_no_password(tmp_path, visit):
    levels = {"F16": [1.0] * 128, "Q8_0": [1.0] * 128, "Q2_K": [14.0] * 128}
    write_run(tmp_path, levels, defaults={"logger.tracking_uri": "http://me:secret@localhost"})
    result = read_result(tmp_path)
    result.quants[2].findings = [{"cause": "too_coarse", "evidence": SCRIPT, "remedy": "Use Q8_0."}]
    result.warnings = [f"3 rows were left out: {SCRIPT}"]
    write_result(tmp_path, result)
    assert "File to ship" in report(tmp_path)
    page = visit(tmp_path)
    assert page.locator("#warnings li").all_inner_texts() == result.warnings
    assert "too_coarse" in page.inner_text("#results")
    assert SCRIPT in page.inner_text(".finding")
    assert "Off the scale: Q2_K at 14.000" in page.inner_text("body")
    assert "secret" not in page.content()


def test_a_field_is_shown_with_the_recall_of_each_value(tmp_path, visit):
    result = read_result(write_run(tmp_path, {"F16": calls(13)}))
    recall = {"true": Score(0, 0, 0.2, 13)}
    result.quants[0].fields = {"urgent": FieldScore(Score(0.8, 0.7, 0.9, 65), recall)}
    write_result(tmp_path, result)
    report(tmp_path)
    cells = visit(tmp_path).locator("#fields td").all_inner_texts()
    assert cells == ["urgent", "", "65", "80.0%", "", "true", "13", "0.0%"]


def test_the_picks_replies_stand_beside_the_expected_ones(sweep, tmp_path, visit):
    wrong = visit(sweep).locator(".samples")
    assert wrong.locator("h2").inner_text() == "Wrong calls of Q4_K_M (lr=1e-4)"
    assert wrong.locator("tbody tr").count() == 4  # 96.9% of 128 are right

    write_run(tmp_path, {"F16": [1.0] * 2}, replies={("F16", "0"): SCRIPT, ("F16", "1"): ""})
    text = report(tmp_path)
    assert "sample replies" in text
    cells = visit(tmp_path).locator(".samples td:last-child")
    assert cells.all_inner_texts() == [SCRIPT, "empty"]


def with_confidence(folder):
    """Of 100 test rows, row n has a confidence of 1 - n / 101, and rows 96 to 99 fall back."""
    wrong = [40, *range(60, 64), *range(80, 100)]
    write_run(folder, {"F16": calls(0)}, test={"F16": calls(wrong, 100)})
    lines, result = read_examples(folder), read_result(folder)
    for n, line in enumerate(x for x in lines if x.split == "test"):
        line.confidence, line.scores["answered"] = 1 - n / 101 * (n < 96), float(n < 96)
    shares = {"answered": 0.96, "answered_accuracy": 75 / 96, "off_topic_caught": 0.9}
    result.quants[0].test.scores |= {name: Score(x, x, x, 50) for name, x in shares.items()}
    result.doubted = [Doubt(SCRIPT, "a.csv, row 2", "zqrow b", 0.97, SCRIPT)]
    result.to_label = [Doubt("zqrow", "b.csv, row 3", SCRIPT, 0.31)]
    write_examples(folder, lines)
    write_result(folder, result)
    result.pick = compare(load_runs([folder]), PickConfig()).picks[0][0].stored_pick
    write_result(folder, result)
    return folder


def test_thresholds_give_what_the_table_says_and_doubts_stay_text(tmp_path, visit):
    text = " ".join(report(with_confidence(tmp_path)).split())
    assert "96.0% of the 50 scored rows, and 78.1% of those" in text and "90.0% of 50 off" in text
    page = visit(tmp_path)
    assert [row.split("\t") for row in page.locator(".thresholds tbody tr").all_inner_texts()] == [
        ["0.0", "96.0%", "78.1%", ""],
        ["0.18", "83.0%", "90.4%", "the most at 90% right"],  # 75 of 83
        ["0.39", "62.0%", "95.2%", "the most at 95% right"],  # 59 of 62
        ["0.41", "60.0%", "98.3%", "the most at 98% right"],
        ["0.5", "51.0%", "98.0%", ""],
        ["0.61", "40.0%", "100.0%", "the most at 99% right"],
        ["0.8", "21.0%", "100.0%", ""],
        ["0.9", "11.0%", "100.0%", ""],
        ["0.99", "2.0%", "100.0%", ""],
    ]
    assert page.locator(".doubted pre, .to_label pre").all_inner_texts() == [
        SCRIPT,
        "zqrow b",
        SCRIPT,
    ]


def test_swept_secrets_are_not_on_the_page(tmp_path):
    for at, word in enumerate(("gelu", "relu")):
        judge, key = f"https://me:zqsecret{at}@localhost/v1", f"zqsecret{at}"
        swept = {"model.act": word, "gguf_eval.judge": judge, "callbacks.hook.api_key": key}
        write_run(tmp_path / str(at), {"F16": calls(at), "Q4_0": calls(9)}, swept, error=judge)
    summarize([tmp_path], tmp_path, PickConfig())
    page = (tmp_path / "report.html").read_text()
    assert "zqsecret" not in page and "act=relu" in page and "api_key=hidden 2" in page


def test_a_model_that_says_nothing_is_named(tmp_path):
    silence = {("F16", "0"): "", ("F16", "1"): "\n"}
    write_run(tmp_path, {"F16": [3.0] * 2}, untrained=[2.0] * 2, replies=silence)
    text = report(tmp_path)
    assert "Every reply of F16 is empty" in text


def test_a_run_that_failed_before_training_has_a_report(tmp_path, visit):
    report(write_failed(tmp_path, {}, "data.jsonl does not exist."))
    assert "data.jsonl does not exist." in visit(tmp_path).inner_text(".pick")


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_csv_has_exact_figures(sweep):
    rows = read_csv(sweep / "results.csv")
    [pick] = [row for row in rows if row["verdict"] == "pick"]
    assert len(rows) == 17
    assert (float(pick["optimizer.lr"]), float(pick["scores.tool_accuracy.value"])) == (
        1e-4,
        124 / 128,
    )
    assert rows[-1]["error"] == SCRIPT


def test_replies_that_look_like_formulas_stay_text_in_the_csv(sweep):
    rows = read_csv(sweep / "examples.csv")
    assert len(rows) == 16 * 128
    replies = [row["reply"] for row in rows if row["level"] == "Q2_K"]
    assert replies[: len(FORMULAS)] == [f"'{formula}" for formula in FORMULAS]


def test_a_training_that_diverged_does_not_flatten_the_other_curves(tmp_path):
    write_run(tmp_path / "0", {"F16": calls(0)}, {"optimizer.lr": 1e-4})
    failed = write_failed(tmp_path / "1", {"optimizer.lr": 1.0}, "Diverged.")
    lines = [{"step": 1, "train/loss": 2.0}, {"step": 2, "train/loss": 1e20}]
    (failed / "metrics.jsonl").write_text("".join(map(json_line, lines)))
    [(_, curves)] = all_charts(compare(load_runs([tmp_path]), PickConfig()))[-1:]
    curves.paint(figure := Figure())
    assert len(figure.axes[0].lines) == 2
    assert 2 < figure.axes[0].get_ylim()[1] < 3
