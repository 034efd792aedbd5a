import sys

import pytest
from playwright.sync_api import expect

from browser import MARKUP, download, shows, visit

pytestmark = pytest.mark.slow

RENDER = """async (pieces) => {
    const terminal = new (await import("./dashboard/terminal.js")).Terminal();
    terminal.print(pieces.map((text) => ({ stream: "stdout", text })));
    return terminal.runs().map((run) => run.text).join("");
}"""
SHOWN_FOR = {
    ("10%\r", "20%\r", "done\r\n"): "done\n\n",
    ("a long line\r\x1b[Kshort",): "short\n",
    ("one\ntwo\x1b[A\rONE\n",): "ONE\ntwo\n",
    ("\x1b", "[3", "1mred"): "red\n",
    ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x07 \x1b[?25l\x1b(B\x07.",): "link .\n",
    ("ab\bc\t\U0001f600",): "ac\t\U0001f600\n",
    ("a 1\nb 1\nc 1\n", "\x1b[2F\x1b[Jb 2\n"): "a 1\nb 2\n\n",
    ("\x1b[999999999A\x1b[38;5m\x1b[48mx",): "x\n",
}


def finished(lab, code, **options):
    job = lab.client.submit("board", [sys.executable, "-c", code], **options)
    job.wait()
    return job


def test_output_is_shown_as_a_terminal_would_show_it(lab, page):
    visit(page, lab)
    assert {pieces: page.evaluate(RENDER, pieces) for pieces in SHOWN_FOR} == SHOWN_FOR


def test_colours_are_shown_and_markup_stays_text(lab, page):
    lab.start_worker()
    job = finished(lab, f"print('\\033[1;32mPASSED\\033[0m {MARKUP}')")
    visit(page, lab, f"jobs/{job.id}")
    expect(page.locator(".log")).to_have_text(f"PASSED {MARKUP}")
    expect(page.locator(".log .bold")).to_have_css("color", "rgb(86, 211, 100)")


def test_a_progress_bar_is_one_line_and_pushes_nothing_away(lab, page):
    lab.start_worker()
    job = finished(lab, "import tqdm; print('first', flush=True); list(tqdm.trange(10000, mininterval=0, miniters=1))")
    visit(page, lab, f"jobs/{job.id}")
    shows(page, "10000/10000")
    first, _bar = page.locator(".log").inner_text().strip().splitlines()
    assert first == "first"


@pytest.mark.parametrize("flags", [[], ["-u"]])
def test_lines_that_are_written_above_a_bar_leave_no_stale_bar(lab, page, flags):
    lab.start_worker()
    code = "import tqdm\nfor n in tqdm.trange(2000, mininterval=0, miniters=1): tqdm.tqdm.write(f'line {n}')"
    (job := lab.client.submit("board", [sys.executable, *flags, "-c", code])).wait()
    visit(page, lab, f"jobs/{job.id}")
    shows(page, "2000/2000", "line 1999")
    lines = [line.strip() for line in page.locator(".log").inner_text().strip().splitlines()]
    numbers = [int(line.removeprefix("line ")) for line in lines if "2000/2000" not in line]
    assert numbers == list(range(numbers[0], 2000))
    assert len(lines) == len(numbers) + 1


def test_a_long_log_is_read_from_its_end_and_downloads_whole(lab, page):
    lab.start_worker()
    job = finished(lab, "for n in range(100_000): print(f'<{n}>', 'x' * 70)")
    answers = []
    page.on("response", lambda answer: "/logs" in answer.url and answers.append(answer))
    visit(page, lab, f"jobs/{job.id}")
    shows(page, "<99999>")
    assert sum(int(each.headers["content-length"]) for each in answers) < 2e6
    first = int(page.locator(".log").inner_text().split("<")[1].split(">")[0])
    page.get_by_role("button", name="Show earlier").click()
    shows(page, f"<{first - 2}>")
    assert download(page, "Download").read_text() == "".join(f"<{n}> {'x' * 70}\n" for n in range(100_000))


def test_a_job_under_a_deleted_ones_id_has_its_own_log(lab, page):
    lab.start_worker()
    old = finished(lab, "print('o' + 'ld')", id="again")
    visit(page, lab, "jobs/again")
    expect(page.locator(".log")).to_have_text("old")
    old.delete()
    finished(lab, "print('new')", id="again")
    expect(page.locator(".log")).to_have_text("new")
