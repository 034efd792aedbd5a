import pytest

from browser import go, visit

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


# What is cut off, leaves its card, or is a sentence in a narrow column.
CRAMPED = """() => [...document.querySelectorAll("main :is(td, dd, button, a, .chip)")].filter((each) => {
    const box = each.getBoundingClientRect(), card = each.closest(".card")?.getBoundingClientRect();
    const isSqueezed = each.matches("td, dd") && each.textContent.length > 80 && box.width < 150;
    return isSqueezed || box.right > (card?.right ?? innerWidth) + 1;
}).map((each) => each.textContent.slice(0, 40))"""
LONG = "a-name-that-goes-on-" + "x" * 60
REASON = "the fan of the third board in the second rack rattles, and a new one is on its way " * 2


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_can_be_read_and_fits_its_screen(lab, page, scheme):
    lab.start_worker(LONG, "--label", f"long={LONG}", key=LONG)
    lab.start_worker("sick", "--health-probe", f"echo {REASON}; false", state="quarantined")
    client, tags = lab.connect(user=LONG), {"sweep": "a", "note": LONG}
    job = client.submit(LONG, ["sh", "-c", f"{COLOURS}; echo error >&2; false"], tags=tags)
    job.wait()
    lease = client.acquire(LONG, duration=600, tags=tags)
    client.submit(LONG, ["true"], tags=tags)
    client.drain(LONG, reason=REASON, deadline=500)
    lab.token(LONG + "2", max_devices=2, keys=[LONG, "board"])
    page.emulate_media(color_scheme=scheme)
    visit(page, lab)
    lists = (
        "workers",
        "timeline",
        "queue",
        "leases",
        f"jobs?tag=note%3D{LONG}",
        f"leases?user={LONG}",
        "usage",
        "tokens",
    )
    for place in *lists, "", f"workers/{LONG}", "workers/sick", f"jobs/{job.id}", f"leases/{lease}":
        go(page, place)
        assert (place, page.evaluate(FAINT_TEXT)) == (place, [])
        for width in 360, 768, 1024, 1920:
            page.set_viewport_size({"width": width, "height": 800})
            page.evaluate("new Promise(requestAnimationFrame)")
            assert (place, width, page.evaluate(CRAMPED)) == (place, width, [])
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (place, width)
