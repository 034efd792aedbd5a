import pytest
from playwright.sync_api import expect

from browser import visit

pytestmark = pytest.mark.slow

# Colours are painted one over the other on a canvas, which reads every way of writing them.
FAINT_TEXT = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const paint = (colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const linear = [...canvas.getImageData(0, 0, 1, 1).data].map((part) => part / 255)
            .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4));
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
    };
    const ground = (element) => {
        if (element.parentElement) ground(element.parentElement);
        return paint(getComputedStyle(element).backgroundColor);
    };
    const contrast = (element) => {
        const pair = [ground(element), paint(getComputedStyle(element).color)];
        return Math.max(...pair) / Math.min(...pair);
    };
    const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
    return [...document.querySelectorAll("body *")].filter((each) => hasText(each) && contrast(each) < 4.5)
        .map((each) => `${each.textContent}: ${contrast(each)}`);
}"""
COLOURS = r"for n in 30 31 32 33 34 35 36 37 40 44 '38;5;16' '48;2;0;0;0'; do printf '\033[%sm%s\033[0m\n' $n $n; done"


@pytest.mark.parametrize(("scheme", "width"), [("light", 360), ("dark", 1280)])
def test_every_page_can_be_read_and_fits_its_screen(lab, page, scheme, width):
    lab.start_worker("w1", "--label", "long=" + "x" * 60)
    lab.start_worker("sick", "--health-probe", "false", state="quarantined")
    job = lab.client.submit("board", ["sh", "-c", f"{COLOURS}; echo error >&2; false"], tags={"sweep": "a"})
    job.wait()
    lease = lab.acquire()
    lab.client.submit("board", ["true"], tags={"sweep": "a"})
    lab.token("ci", max_devices=2)
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    visit(page, lab)
    lists = "workers", "timeline", "queue", "leases", "jobs?tag=sweep%3Da", "usage", "tokens", ""
    for place in *lists, "workers/w1", "workers/sick", f"jobs/{job.id}", f"leases/{lease}":
        page.goto(f"http://{lab.address}/#/{place}")
        page.reload()
        expect(page.locator("h1")).to_be_visible()
        assert (place, page.evaluate(FAINT_TEXT)) == (place, [])
        assert page.evaluate("document.documentElement.scrollWidth") <= width, place
