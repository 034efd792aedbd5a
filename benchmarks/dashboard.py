"""The dashboard in Chromium: what an idle Overview costs, and how long pages take with a large fleet and a long log."""

import asyncio
import contextlib
import json
import resource
import sqlite3
import sys
import time

import psutil
from playwright.async_api import async_playwright

from tests.lab import TOKEN, program

from . import simulated
from .report import target

WORKERS, JOBS, KEYS = 2000, 20_000, 12
IDLE_SECONDS = 60
PLACES = "workers", "timeline", "queue", "leases", "jobs", "jobs?tag=sweep%3D3", "jobs?search=zz", "usage", ""


def run(lab):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(measure(lab, populate(lab)))


def populate(lab):
    """Gives the id of a job with a log of 40 MB. The other jobs are copies of its record."""
    lab.start_tracker("--silent", heartbeat=5)
    lab.start_worker()
    job = lab.client.submit("board", [sys.executable, "-c", "for n in range(500_000): print(n, 'x' * 72)"])
    job.wait()
    with sqlite3.connect(lab.folder / "state" / "tracker.db") as database:
        *row, record = database.execute("SELECT * FROM jobs").fetchone()
        record = json.loads(record)
        for number in range(JOBS):
            record["id"], record["spec"]["tags"] = f"copy-{number}", {"sweep": str(number % 10)}
            values = record["id"], *row[1:4], number, row[5], 0, json.dumps(record)
            database.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
    database.close()
    return job.id


async def measure(lab, long_job):
    workers = [simulated.Worker(f"key-{number % KEYS}", held=[]) for number in range(WORKERS)]
    await asyncio.gather(*(worker.connect(lab.tracker.port) for worker in workers))
    client = await simulated.Client("someone", lambda _: None).connect(lab.tracker.port)
    for number in range(WORKERS // 2):
        client.ask({"key": f"key-{number % 5}"})
    async with open_overview(lab) as page:
        print(f"\nThe dashboard with {WORKERS:,} workers of {KEYS} keys and {JOBS:,} jobs: ms to show each page")
        for place in f"jobs/{long_job}", *PLACES:
            start = time.perf_counter()
            await page.evaluate(_OPEN, place)
            print(f"  {place or 'overview':<34}{1e3 * (time.perf_counter() - start):>10.0f}")
        await asyncio.sleep(IDLE_SECONDS / 4)
        before = browser_seconds()
        await asyncio.sleep(IDLE_SECONDS)
        target("an idle Overview's share of a core in %", 100 * (browser_seconds() - before) / IDLE_SECONDS, most=3)


@contextlib.asynccontextmanager
async def open_overview(lab):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium", "chromium-browser"))
        page = await browser.new_page()
        await page.goto(f"http://{lab.address}/")
        await page.fill("input", TOKEN)
        await page.keyboard.press("Enter")
        await page.wait_for_selector(".tiles")
        yield page
        await browser.close()


_OPEN = """async (place) => {
    location.hash = `#/${place}`;
    await new Promise((resolve) => addEventListener("hashchange", resolve));
    do await new Promise(requestAnimationFrame);
    while (!document.querySelector("#loading").hidden);
}"""


def browser_seconds():
    return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(True) if "chrom" in each.name())
