import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

import layerscope
from layerscope._onnx.demo_network import demo_network
from layerscope._records import Finding, Kernel, Latency, Run
from tests.models import products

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
    return layerscope.profile(demo_network(), runs=5, threads=1)


def names(page):
    return page.locator(f"{ROWS} td:first-child").evaluate_all("all => all.map(td => td.title)")


def test_headline_and_findings_come_first_and_charts_are_drawn(opened, profiled):
    with opened(profiled) as page:
        expect(page.locator(".figures")).to_contain_text("583,401,472")
        parts = (".figures", "#findings", "#icicle", "#layers", "#memory")
        tops = [page.locator(part).bounding_box()["y"] for part in parts]
        assert tops == sorted(tops)
        expect(page.locator("#memory svg")).to_contain_text("12.6 MB")  # 3 x 16 x 256 x 256 x 4
        assert page.locator("#roofline circle").count() >= 12
        assert page.locator("#distributions rect").count() > 0


def test_the_table_searches_sorts_and_collapses(opened, profiled):
    with opened(profiled) as page:
        page.fill("#search", "POOL1")
        assert names(page) == ["(model)", "spp", "spp.pool13"]
        page.fill("#search", "")
        page.click("#collapse")
        assert names(page)[1:4] == ["stem", "stage1", "stage2"]
        page.click("#layers th:has-text('Params') button")
        assert names(page)[1:4] == ["stage3", "neck", "stage2"]
        page.click("#layers button[aria-label=neck]")
        assert names(page)[2:5] == ["neck", "neck.conv", "neck.bn"]


def test_the_icicle_switches_and_zooms(opened, profiled):
    with opened(profiled) as page:
        assert page.locator("#metrics button").all_inner_texts() == [
            "Time",
            "MACs",
            "Parameters",
            "Memory",
        ]
        page.click("[data-metric=macs]")
        whole = page.locator(".block").first.bounding_box()["width"]
        neck = page.locator(".block", has_text="neck")
        share = 32 * 32 * 512 * 128 / 583_401_472
        assert neck.bounding_box()["width"] == pytest.approx(whole * share, abs=1)
        neck.click()
        expect(page.locator(".block").first).to_contain_text("neck")


def test_choosing_a_finding_highlights_its_layers(opened, profiled):
    with opened(profiled) as page:
        page.locator(".finding button").first.click()
        marked = page.locator("tr.highlighted td:first-child")
        titles = marked.evaluate_all("all => all.map(td => td.title)")
        assert "stem.mish" in titles
        assert all(".mish" in title for title in titles)
        page.locator(".finding button").first.click()
        expect(marked).to_have_count(0)


def test_a_phone_needs_no_sideways_scrolling_and_dark_is_dark(opened, profiled):
    def brightness(page):
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    with opened(profiled, width=360, color_scheme="dark") as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert brightness(page) < 50
        page.click("#theme")
        assert brightness(page) > 200


def test_names_stay_text(opened, tmp_path):
    report = layerscope.summary(products(tmp_path / "m.onnx", ["<img src=x>", "b"]))
    kernel = Kernel(ATTACK, ATTACK, "matmul", 5.0)
    run = Run(ATTACK, ATTACK, kernels=(kernel,), samples_us=(1, 2), latency_us=Latency.of([1, 2]))
    finding = Finding("r", ATTACK, ATTACK, 1.0, "exact", ATTACK, None, ATTACK, (ATTACK,), 0, (0,))
    report = replace(report, runs=(run,), findings=(finding,), warnings=(ATTACK,))
    with opened(report) as page:
        expect(page.locator("#layers")).to_contain_text("<img src=x>")
        page.click(".finding button")
        expect(page.locator("tr.highlighted")).to_contain_text(ATTACK)
        assert page.locator("img").count() == 0
        assert page.title() != "hit"
    assert "<img" not in (tmp_path / "report.html").read_text()


def test_twenty_thousand_operators_keep_the_page_small(opened, tmp_path):
    model = products(tmp_path / "m.onnx", [f"op{number}" for number in range(20_000)], width=2)
    with opened(layerscope.summary(model)) as page:
        assert page.evaluate("document.querySelectorAll('*').length") < 3000
        page.evaluate("document.querySelector('#layers .scroll').scrollTop = 1e9")
        expect(page.locator(ROWS).last).to_contain_text("op19999")
        page.fill("#search", "op12345")
        assert names(page) == ["(model)", "op12345"]


def test_a_sweep_plots_latency_against_macs(opened, tmp_path):
    paths = [products(tmp_path / f"{width}.onnx", width=width) for width in (16, 256)]
    with opened(layerscope.sweep(paths, command="bench", runs=3)) as page:
        expect(page.locator("#scatter h2")).to_have_text("Latency against MACs")
        small, large = (dot.bounding_box()["x"] for dot in page.locator("#scatter circle").all())
        assert small < large


def test_compare_shows_before_beside_after(opened, tmp_path):
    a, b = products(tmp_path / "a.onnx"), products(tmp_path / "b.onnx", ["first"])
    with opened(layerscope.compare(a, b, runs=10)) as page:
        macs = page.locator("#changes .pair", has_text="MACs")
        assert macs.locator("span").all_inner_texts() == ["before", "8.19K", "after", "4.10K"]


def test_a_notebook_shows_the_page_in_a_frame(opened, profiled):
    with opened(f'<link rel="icon" href="data:,">{profiled._repr_html_()}') as page:
        expect(page.frame_locator("iframe").locator("#layers")).to_contain_text("stage1")
