"""Driving the explorer in a browser."""

import csv
import io
import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
from playwright.sync_api import expect
from serving import until

MARKUP = "<img src=x onerror=window.hacked=1>"
POINTS, CELLS = ".mark-symbol.role-mark path", ".mark-rect.role-mark path"
expect.set_options(timeout=60_000)


def program(*names):
    """The path of the first that is installed. Without one, the test is skipped."""
    path = os.environ["PATH"] + os.pathsep + "/usr/sbin"
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None) or pytest.skip(
        f"needs {names[0]}"
    )


@contextmanager
def watched_page(context):
    """A test also fails on a script error, a blocked resource, or a request to another host."""
    page, faults = context.new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda r: re.match(r"http://127\.0\.0\.1:|blob:|data:", r.url) or faults.append(r.url))
    try:
        yield page
        assert page.evaluate("window.hacked") is None
    finally:
        page.close()
    assert faults == []


def card(page, title):
    return page.locator("section.card", has=page.get_by_role("heading", name=title, exact=True))


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name, exact=True).click()


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def point_at(page, mark, right=0, down=0):
    """Move the pointer to a figure's mark, which another may cover."""
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 + right, box["y"] + box["height"] / 2 + down)


def click_at(page, mark):
    point_at(page, mark)
    page.mouse.down()
    page.mouse.up()


def download(within, kind):
    """The file's name and content."""
    with within.page.expect_download() as started:
        press(within, kind)
    return started.value.suggested_filename, started.value.path().read_bytes()


def csv_rows(within):
    return list(csv.DictReader(io.StringIO(download(within, "CSV")[1].decode())))


def copied(within, kind):
    within.page.evaluate("navigator.clipboard.writeText('')")
    press(within, kind)
    return until(lambda: within.page.evaluate("navigator.clipboard.readText()"))


def figures(value, low, high):
    """As a tile or a row of a table reads."""
    return f"{value:.3f}{low:.3f} to {high:.3f}"


def python_result(code):
    names = {}
    exec(code, names)
    return names["result"]


@contextmanager
def behind_nginx(url, prefix, folder):
    """The address of a server under a path prefix of a reverse proxy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    scratch = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {scratch}
            server {{ listen 127.0.0.1:{port};
                location {prefix}/ {{ proxy_pass {url}/; }}
                location / {{ return 404; }} }} }}"""
    )
    nginx, outer = program("nginx"), f"http://127.0.0.1:{port}{prefix}"

    def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{outer}/health", trust_env=False).is_success

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(answers)
            yield outer
        finally:
            process.terminate()
