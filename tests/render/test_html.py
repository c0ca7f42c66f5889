"""Uses the page in Chromium as a reader would. All the tests share one browser."""

import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

import layerscope
from layerscope._records import Finding, Kernel, Latency, Run
from layerscope._records.verdicts import LayerError
from tests.models import products
from tests.render import reports

ATTACK = "</script><img src=x onerror=\"document.title='hit'\"><!--"
ROWS = "#layers tbody tr:not(.spacer)"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program and not os.environ.get("CI"):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report, and fails on any console message or request that follows."""

    @contextmanager
    def open_report(report, width=1280, **options):
        path, noise = tmp_path / "report.html", []
        path.write_text(report) if isinstance(report, str) else report.save(path)
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", lambda error: noise.append(str(error)))
        page.on("request", lambda r: r.url == path.as_uri() or noise.append(r.url))
        page.goto(path.as_uri())
        yield page
        page.close()
        assert noise == []

    return open_report


@pytest.fixture(scope="module")
def profiled():
    return reports.profiled()


def names(page, rows=ROWS):
    return page.locator(f"{rows} td:first-child").evaluate_all("all => all.map(td => td.title)")


def chosen_rows(page):
    return names(page, "#layers tr[aria-selected=true]")


def labels(page, selector):
    found = page.locator(selector).evaluate_all("all => all.map(node => node.ariaLabel)")
    return [label.split(" · ")[0] for label in found]


def test_the_answer_and_the_findings_come_first_and_charts_are_drawn(opened, profiled):
    with opened(profiled) as page:
        expect(page.locator(".figures")).to_contain_text("583,401,472")
        parts = ("#answer", ".figures", "#findings", "#icicle", "#layers", "#memory")
        tops = [page.locator(part).bounding_box()["y"] for part in parts]
        assert tops == sorted(tops)
        expect(page.locator("#memory svg")).to_contain_text("12.6 MB")  # 3 x 16 x 256 x 256 x 4
        assert page.locator("#roofline circle").count() >= 12
        assert page.locator("#distributions rect").count() > 0


def test_a_failed_check_is_on_the_first_screen_above_the_speed(opened):
    with opened(reports.compared(passed=False)) as page:
        first, second = page.locator("#answer p").all_inner_texts()
        assert first == "A check failed for b.onnx: the outputs differ."
        assert second == "b.onnx is 4.0 times as fast as a.onnx (8.00 ms to 2.00 ms)."
        assert page.locator("#answer").bounding_box()["y"] < 150


def test_an_optimize_page_says_what_won_and_shows_only_what_changed(opened):
    with opened(reports.optimised()) as page:
        expect(page.locator("#answer")).to_contain_text("with the same outputs. Changes: fold.")
        expect(page.locator("tr.marked")).to_contain_text("chosen")
        changed = page.locator("section:has(h2:text('What changed')) td:first-child")
        assert changed.all_inner_texts() == ["Latency"]
        sides = page.locator("#distributions text.strong").all_text_contents()
        assert sides == ["8.00 ms · before", "2.00 ms · after"]


def test_sorting_ranks_whole_paths_with_shares_and_keeps_the_focus(opened, profiled):
    run = profiled.runs[0]
    times = {path: 0 for kernel in run.kernels for path in kernel.layers[:1]}
    for kernel in (kernel for kernel in run.kernels if kernel.layers):
        times[kernel.layers[0]] += kernel.time_us
    slowest = sorted(times, key=times.get, reverse=True)[:3]
    with opened(profiled) as page:
        page.locator("#layers th:has-text('Time') button").press("Enter")
        assert names(page)[:3] == slowest
        expect(page.locator(ROWS).first).to_contain_text(slowest[0])
        share = times[slowest[0]] / run.kernel_sum_us
        expect(page.locator(f"{ROWS} .share").first).to_have_text(f"{share:.1%}")
        expect(page.locator("#layers th:has-text('Time') button")).to_be_focused()
        page.fill("#search", "POOL1")
        assert names(page) == ["spp.pool13"]
        page.click("#collapse")
        page.click("#layers td[title=neck] .toggle")
        assert names(page)[6:9] == ["neck", "neck.conv", "neck.bn"]


def test_a_layer_is_chosen_in_all_the_views(opened, profiled):
    with opened(profiled) as page:
        page.click("[data-value=macs]")
        whole = page.locator(".block").first.bounding_box()["width"]
        neck = page.locator(".block[aria-label^='neck ']")
        share = 32 * 32 * 512 * 128 / 583_401_472
        assert neck.bounding_box()["width"] == pytest.approx(whole * share, abs=1)
        neck.click()
        assert page.locator("#icicle .path button").all_inner_texts()[-1] == "neck"
        assert chosen_rows(page) == ["neck"]
        expect(page.locator(".node.chosen b")).to_have_text("neck")

        page.click("#layers td[title='stage1.down.conv'] .label")
        assert labels(page, ".block.chosen") == ["stage1.down.conv"]
        path = page.locator("#graph .path button")
        assert path.all_inner_texts() == ["Whole model", "stage1", "down"]
        expect(page.locator(".node.chosen b")).to_have_text("conv")
        expect(page.locator("#graph svg")).to_contain_text("1x32x128x128")
        expect(page.locator("#graph .legend")).to_contain_text("one fused kernel")

        path.first.click()
        page.click(".node:has-text('spp')")
        page.click(".node:has-text('pool9')")
        assert chosen_rows(page) == ["spp.pool9"]
        row, frame = (page.locator(f"#layers {s}").bounding_box() for s in (".cursor", ".scroll"))
        assert frame["y"] < row["y"] < frame["y"] + frame["height"] - row["height"]


def test_a_finding_lights_only_its_layers_even_after_a_zoom(opened, profiled):
    finding = profiled.findings[0]
    assert "stem.mish" in finding.layers
    with opened(profiled) as page:
        page.locator(".finding h3").first.dblclick()
        assert page.evaluate("scrollY") == 0 and chosen_rows(page) == []
        page.click("[data-value=macs]")
        page.click(".block[aria-label^='neck ']")
        page.locator(".finding button").first.click()
        assert set(chosen_rows(page)) == set(finding.layers)
        lit = [name for name in labels(page, ".block:not(.faded)") if "small layers" not in name]
        assert "stem.mish" in lit
        assert all(".mish" in name for name in lit)
        page.locator(".finding button").first.click()
        expect(page.locator(".block.faded")).to_have_count(0)


def test_the_keyboard_reaches_every_view_and_leaves_it(opened, profiled):
    with opened(profiled) as page:
        page.locator("#metrics button").last.focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        page.keyboard.press("ArrowRight")
        page.keyboard.press("Enter")
        assert chosen_rows(page) == ["stem"]
        expect(page.locator(".block.chosen")).to_be_focused()
        page.locator(".node.chosen").press("Enter")
        expect(page.locator("#graph .node:focus b")).to_have_text("conv")
        for key in ("ArrowLeft", "ArrowDown", "Enter"):
            page.locator("#layers table").press(key)
        assert chosen_rows(page) == ["stage1"]
        expect(page.locator("#layers table")).to_be_focused()
        page.locator("#layers th button").last.press("Tab")
        assert not page.evaluate("document.activeElement.closest('#layers')")


def test_a_printed_page_has_every_row_and_light_colours(opened, profiled):
    with opened(profiled) as page:
        page.click("#theme")
        page.click("#collapse")
        page.set_viewport_size({"width": 703, "height": 1000})  # A4, less its margins
        page.emulate_media(media="print")
        expect(page.locator("#count")).to_have_text(re.compile(r"(\d+) of \1 rows"))
        assert page.locator(ROWS).count() == int(page.inner_text("#count").split()[0])
        assert page.evaluate("document.documentElement.scrollWidth") <= 703
        expect(page.locator("h1")).to_have_css("color", "rgb(27, 34, 48)")
        expect(page.locator(".block").first).to_have_css("print-color-adjust", "exact")
        expect(page.locator("details:not([open])")).to_have_count(0)


def test_a_phone_reaches_every_column_and_a_tap_shows_a_block(opened, profiled):
    with opened(profiled, width=360, has_touch=True) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator("th:not(:visible):not(details th)")).to_have_count(0)
        page.tap(".block[aria-label^='stem ']")
        expect(page.locator("#icicle .choice")).to_contain_text("28.3M MACs")  # 256 x 256 x 16 x 27
        name = page.locator(f"{ROWS} td").first
        left = name.bounding_box()["x"]
        page.evaluate("document.querySelector('#layers .scroll').scrollLeft = 1e4")
        assert name.bounding_box()["x"] == left


def test_a_sweep_has_short_names_sorts_and_labels_every_dot(opened):
    with opened(reports.swept()) as page:
        models = page.locator("table.sortable td:first-child")
        assert models.all_inner_texts()[:2] == ["net0.onnx", "net1.onnx"]
        expect(page.locator("tr.marked")).to_contain_text("net7.onnx")
        page.click("table.sortable th:has-text('Median') button")
        assert models.all_inner_texts()[:2] == ["net7.onnx", "net6.onnx"]
        expect(page.locator("details.warning summary")).to_have_text("6 more warnings")
        assert page.locator("#scatter text.strong").count() == page.locator("circle").count() == 8
        assert all(f"net{n}.onnx" in page.text_content("#scatter") for n in range(8))


def test_the_best_choices_are_marked_and_tokens_are_plotted(opened):
    scored = reports.scored()
    with opened(replace(scored, runs=scored.runs + reports.generating().runs)) as page:
        dots = page.locator("#accuracy circle").evaluate_all(
            "all => all.map(c => c.matches('.best'))"
        )
        assert dots == [True, False, True]
        short, long = (dot.bounding_box() for dot in page.locator("#generation circle").all())
        assert short["x"] < long["x"] and short["y"] < long["y"]


def test_the_chart_of_errors_leads_to_the_layer(opened, tmp_path):
    model = layerscope.summary(products(tmp_path / "m.onnx", ["a", "b", "c"])).models[0]
    errors = (LayerError("a", 0, 0), LayerError("b", 0.2, 0.2), LayerError("c", None, None))
    report = reports.compared()
    report = replace(
        report, models=(model,), comparison=replace(report.comparison, layer_errors=errors)
    )
    with opened(report) as page:
        expect(page.locator("#errors text.strong")).to_have_text("b")
        page.click("#errors rect")
        assert chosen_rows(page) == ["b"]
        expect(page.locator(".node.chosen")).to_contain_text("20%")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_nothing_serious(opened, profiled, scheme):
    compared = reports.compared(passed=False)
    report = replace(profiled, checks=compared.checks, view=replace(profiled.view, depth=1))
    with opened(report, color_scheme=scheme) as page:
        page.click(".block[aria-label^='stem ']")
        page.click("#collapse")
        found = Axe().run(page).response["violations"]
        serious = [v for v in found if v["impact"] in ("serious", "critical")]
        assert [(v["id"], v["nodes"][0]["html"]) for v in serious] == []


def test_names_stay_text(opened, tmp_path):
    report = layerscope.summary(products(tmp_path / "m.onnx", ["<img src=x>", "b"]))
    kernel = Kernel(ATTACK, ATTACK, "matmul", 5.0)
    run = Run(ATTACK, ATTACK, kernels=(kernel,), samples_us=(1, 2), latency_us=Latency.of([1, 2]))
    finding = Finding("r", ATTACK, ATTACK, 1.0, "exact", ATTACK, None, ATTACK, (ATTACK,), 0, (0,))
    report = replace(report, runs=(run,), findings=(finding,), warnings=(ATTACK,))
    with opened(report) as page:
        expect(page.locator("#layers")).to_contain_text("<img src=x>")
        expect(page.locator("#graph")).to_contain_text("<img src=x>")
        page.click(".finding button")
        assert chosen_rows(page) == [ATTACK]
        assert page.locator("img").count() == 0
        assert page.title() != "hit"
    assert "<img" not in (tmp_path / "report.html").read_text()


def test_twenty_thousand_operators_keep_the_page_small_and_usable(opened, tmp_path):
    model = products(tmp_path / "m.onnx", [f"op{number}" for number in range(20_000)], width=2)
    with opened(layerscope.summary(model)) as page:
        assert page.evaluate("document.querySelectorAll('*').length") < 3000
        page.click(".block:has-text('20,000 × MatMul')")
        page.click(".block[aria-label^='op1600 and']")
        assert page.locator("#icicle .path button").count() == 3
        page.evaluate("document.querySelector('#layers .scroll').scrollTop = 1e9")
        expect(page.locator(ROWS).last).to_contain_text("op19999")
        page.fill("#search", "op12")
        expect(page.locator("#layers td[title=op12]")).to_be_in_viewport()
        page.fill("#search", "op12345")
        page.click("#layers td[title=op12345]")
        expect(page.locator(".node.chosen b")).to_have_text("op12345")
        assert labels(page, ".block.chosen") == ["op12345"]


def test_a_released_report_opens_without_the_graph(opened):
    with opened(layerscope.load(reports.RELEASED / "profile.json")) as page:
        expect(page.locator("#graph")).to_be_hidden()
        page.locator(ROWS).nth(1).click()
        assert len(chosen_rows(page)) == 1


def test_a_notebook_shows_the_page_in_a_frame(opened, profiled):
    with opened(f'<link rel="icon" href="data:,">{profiled._repr_html_()}') as page:
        expect(page.frame_locator("iframe").locator("#layers")).to_contain_text("stage1")


def test_a_table_takes_a_row_of_its_own_before_it_is_cut(opened):
    with opened(reports.optimised(), width=1100) as page:
        cell = page.locator(".grid > section:not(.wide) td").last
        cell.evaluate("cell => cell.textContent = '0'.repeat(50)")
        hidden = "cards => cards.map(card => card.scrollWidth - card.clientWidth)"
        assert set(page.locator(".grid > section:not(.wide) .scroll").evaluate_all(hidden)) == {0}
