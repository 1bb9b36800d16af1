"""The status page as Chromium shows it. test_page.py runs these."""

import base64
import os
import re
import shutil
import ssl
import sys
from pathlib import Path

import pytest
from cluster import Cluster, Release
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from visitor import Visitor, link_for

from browser import chromium
from harness import GIB, ROOT, Gate, Shed, python, wait_until
from standins import GPU_JOB

MARKUP = "<b id=injected>bold</b> & </pre>"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def each(self, selector, expression="node.innerText"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        return "\n".join(self.each(selector)).replace("\N{NO-BREAK SPACE}", " ")

    def wait_for(self, selector, words):
        try:
            wait_until(lambda: words in self.text(selector), 60)
        except TimeoutError as error:
            error.add_note(f"no {words!r} in {selector}:\n{self.text('body')[:3000]}")
            raise

    def click(self, selector):
        self.driver.find_element(By.CSS_SELECTOR, selector).click()

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def focused(self):
        return self.text("a:focus")

    def emulate(self, scheme="light", width=1280):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        screen = {"width": width, "height": 720, "deviceScaleFactor": 1.25, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.driver.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")

    def look(self, name):
        """Checks the layout in each form that people see, and keeps pictures if that is asked."""
        for scheme, width in (("dark", 1280), ("light", 400), ("light", 1280)):
            self.emulate(scheme, width)
            [(wide, high)] = self.each("html", "[node.scrollWidth, node.scrollHeight]")
            assert wide <= width
            if folder := os.environ.get("TRAINSHED_SCREENSHOTS"):
                clip = {"x": 0, "y": 0, "width": width, "height": high, "scale": 1}
                options = {"clip": clip, "captureBeyondViewport": True}
                data = self.driver.execute_cdp_cmd("Page.captureScreenshot", options)["data"]
                Path(folder, f"{name}-{scheme}-{width}.png").write_bytes(base64.b64decode(data))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("browser") / "scratch"
    with chromium(Path(os.environ["BROWSER_FOLDER"]), scratch) as driver:
        yield driver


@pytest.fixture
def page(driver):
    """Fails a test whose page throws, or does what its content security policy forbids."""
    page = Page(driver)
    page.emulate()
    yield page
    driver.get("about:blank")
    complaints = [entry for entry in driver.get_log("browser") if entry["source"] != "network"]
    assert [entry for entry in complaints if "Failed to fetch" not in entry["message"]] == []


def test_devices_the_queue_and_a_job_that_recovers(page, shed, gpus, gate):
    desktop = gpus.add(total=12 * GIB, display=True, utilization=8)
    gpus.add(total=24 * GIB, utilization_each=40)
    desktop.hold(GIB * 3 // 2, "compositor", graphics="only")
    gpus.serve(shed)
    shutil.copy(Path(__file__).with_name("toy_training.py"), shed.workdir / "train.py")
    shed.env["PATH"] = f"{Path(sys.executable).parent}:{shed.env['PATH']}"

    def hold(name, budget, used):
        steps = [f"alloc={used}", "print=held", f"wait={gate}"]
        flags = [f"--name={name}", f"--gpu-memory={budget}", "--memory=1G"]
        job_id = shed.submit(*flags, "--", *GPU_JOB, *steps)
        shed.wait_for_output(job_id, "held")
        return job_id

    shed.cli("run", "--name=prepare-data", "--device=cpu", "--", "true")
    failed = shed.submit("--name=evaluate", "--device=cpu", *python("{}['label']"))
    shed.wait(failed)
    large = hold("fine-tune", "14G", "11G")
    hold("embeddings", "5G", "2G")
    flags = ["--name=fit-a-line", "--gpu-memory=6G", "--memory=256M"]
    flags += ["--upload", f"--env=GPU_JOB={GPU_JOB[-1]}", f"--env=GATE={gate}"]
    trained = shed.submit(*flags, "--", "python", "train.py")
    page.driver.get(link_for(shed, trained))
    page.wait_for(".log", "Trained")
    assert "link" not in page.driver.current_url

    page.wait_for("#curves figcaption", "val_loss")
    assert len(page.each("#curves .curve", "1")) == 2
    lanes = page.each("#memory-1 .lane title", "node.textContent")
    assert [title.split(",")[0] for title in lanes] == [
        "Attempt 1: native_crash",
        "Attempt 2: running",
    ]
    # Four GiB and half a one for its context, of six.
    shares = "node.querySelector('.used-area').getBBox().height / "
    shares += "node.querySelector('.budget-area').getBBox().height"
    wait_until(lambda: 0.73 < page.each("#memory-1 .lane", shares)[1] < 0.78)
    assert all(words in page.text("#attempts") for words in ("SIGABRT", "Its files are kept"))
    page.look("job")
    page.click("button[name=family][value=weight]")
    page.wait_for("#curves h2", "Weight")
    page.click("button[name=attempt][value='1']")
    page.wait_for(".log", "Starting afresh")

    shed.submit("--name=large-batch", "--gpu-memory=20G", "--memory=1G", "--", "true")
    shed.submit("--name=export", "--after", large, "--", "true")
    page.click(".brand")
    page.wait_for("#queue", "20 GiB")
    assert f"job {large}" in page.text("#queue")
    assert "KeyError" in page.text("#ended")
    assert "Attempt 2, after native_crash" in page.text("#running")
    page.wait_for(".device", "compositor 1.5 GiB")
    block = f".device:last-child .tenant[data-key='{large}']"
    shares = page.each(f"{block}, {block} > *", "node.offsetWidth / node.parentNode.clientWidth")
    assert shares == pytest.approx([14 / 24, 11.5 / 14], abs=0.02)
    page.look("overview")

    page.click(f"#ended a[href='#job={failed}']")
    page.wait_for("#diagnosis", "KeyError: 'label'")
    page.wait_for(".log", "Traceback")
    page.look("failed")


def test_stock_trainers_show_their_loss_and_time_left(page, shed):
    edits = {
        "lightning": ("max_epochs=12", "max_epochs=1000"),
        "transformers": ("max_steps=60", "max_steps=9000, logging_steps=2"),
    }
    for name, edit in edits.items():
        source = (ROOT / f"tests/e2e/work/scripts/{name}_train.py").read_text()
        source = source.replace("save_top_k=-1", "save_top_k=1").replace(*edit)
        (shed.workdir / f"{name}_train.py").write_text(source)
        flags = ["--upload", "--memory=2G", "--env=HF_HUB_OFFLINE=1", "--env=OMP_NUM_THREADS=1"]
        job_id = shed.submit(f"--name={name}", *flags, sys.executable, f"{name}_train.py")
        page.driver.get(link_for(shed, job_id))
        page.wait_for("main", "Time left")
        page.wait_for("#curves figcaption", "loss")
        wait_until(lambda: max(page.each("#curves .curve", "node.getTotalLength()"), default=0) > 0)
        page.look(name)
    page.click(".brand")
    standing = r"of [\d,]+, loss \d[^,]*, time left \d"
    wait_until(lambda: len(re.findall(standing, page.text("#running"))) == len(edits))
    page.look("progress")


def test_names_and_logs_stay_text_and_the_log_is_live(page, shed, gate):
    source = """
        import json, os, sys
        print(sys.argv[1], "\\x1b[31mred\\x1b[0m")
        print("10%\\r50%\\r100%")
        with open(os.environ["TRAINSHED_METRICS"], "a") as metrics:
            for step, value in enumerate([2.0, 1.0, float("nan")]):
                print(json.dumps({"step": step, sys.argv[1]: value}), file=metrics)
        print("caf", end="", flush=True)
        os.write(1, "é".encode()[:1])
        open(sys.argv[2]).read()
        os.write(1, "é".encode()[1:] + b" \\xff\\n")
        raise ValueError(sys.argv[1])
    """
    job_id = shed.submit("--name", MARKUP, "--env=KEY=hunter2", *python(source, MARKUP, gate))
    page.driver.get(link_for(shed))
    page.wait_for("#running", MARKUP)
    assert page.each("#injected") == []
    page.click("#running a")
    page.wait_for(".log", "caf")
    gate.open()
    page.wait_for(".log", "ValueError")
    assert page.each(".log", "node.textContent")[0].startswith(f"{MARKUP} red\n100%\ncafé \ufffd\n")
    page.wait_for("#diagnosis", MARKUP)
    page.wait_for("#curves", f"{MARKUP} was not finite at step 2")
    assert page.text("h1").startswith(f"Job {job_id}: {MARKUP}")
    assert page.each("#injected") == []
    assert "hunter2" not in page.driver.page_source


def test_a_sweeps_curves_share_a_chart_and_its_runs_are_ranked(page, shed):
    source = """
        import json, os, sys
        rate = float(sys.argv[1])
        with open(os.environ["TRAINSHED_METRICS"], "a") as metrics:
            for step in range(60):
                loss = 2 * (1 - rate) ** step + rate
                print(json.dumps({"step": step, "loss": loss, "pace": rate}), file=metrics)
    """
    grid = ["--grid=lr=0.003,0.01,0.03,0.1,0.3,oops", f"--grid=tag={MARKUP}"]
    shed.cli("sweep", *grid, *python(source, "{lr}", "{tag}"))
    shed.cli("wait", "g1", check=False)
    page.driver.get(link_for(shed, "g1"))
    page.wait_for("#diagnosis", "5 succeeded, 1 failed")
    wait_until(lambda: len(page.each("#curves path.curve")) == 5)

    def ranked():
        return " ".join(page.each("#runs td[data-title=lr]"))

    assert ranked() == "0.1 0.3 0.03 0.01 0.003 oops"
    assert (MARKUP in page.text("#runs"), page.each("#injected")) == (True, [])
    page.look("sweep")
    page.driver.find_element(By.XPATH, "//button[contains(., 'pace')]").click()
    wait_until(lambda: ranked() == "0.3 0.1 0.03 0.01 0.003 oops")
    page.click("#runs a")
    page.wait_for("h1", "Job")
    assert page.each("a[href*=g1]")


def test_a_long_log_opens_at_its_end_and_a_long_curve_keeps_its_spike(page, shed, tmp_path):
    source = """
        import os, sys
        with open(os.environ["TRAINSHED_METRICS"], "a") as metrics:
            for step in range(50_000):
                loss = 1000 if step == 777 else 1 + step % 7
                print(f'{{"step": {step}, "loss": {loss}}}', file=metrics)
        for flood, gate in enumerate(sys.argv[1:]):
            open(gate).read()
            print("".join(f"{n}\\n" for n in range(flood * 10**6, (flood + 1) * 10**6)), end="")
            sys.stdout.flush()
    """
    gates = [Gate(tmp_path / name) for name in ("first", "second")]
    job_id = shed.submit(*python(source, *gates))
    gates[0].wait_for_job()
    page.driver.get(link_for(shed, job_id))
    page.wait_for("#curves figcaption", f"loss {1 + 49_999 % 7}")
    wait_until(lambda: "40,000" in page.each("#curves svg", "node.textContent")[0])
    assert "1,000" in page.each("#curves text", "node.textContent")
    assert page.each("#curves .curve", "node.getAttribute('d').split('L').length")[0] <= 4000

    def lines():
        return page.each(".log", "node.textContent")[0].split()

    for gate, last in zip(gates, ("999999", "1999999"), strict=True):
        gate.open()
        wait_until(lambda last=last: lines()[-1:] == [last])
    shown = len(lines())
    assert shown < 100_000
    assert page.each(".log", "node.scrollHeight - node.scrollTop - node.clientHeight")[0] < 8
    page.click("button[name=earlier]")
    wait_until(lambda: len(lines()) > shown)
    # The first may be the end of a line.
    numbers = list(map(int, lines()[1:]))
    assert numbers == list(range(numbers[0], 2 * 10**6))


def test_the_keyboard_reaches_a_job_and_keeps_its_place_through_a_refresh(page, shed, gate):
    first = shed.submit("--name=first", *gate.command)
    shed.submit("--name=second", "--after", first, "--", "true")
    page.driver.get(link_for(shed))
    page.wait_for("#queue", "second")
    for _ in range(10):
        if "second" not in page.focused():
            page.press(Keys.TAB)
    shed.submit("--name=third", "--priority=5", "--after", first, "--", "true")
    page.wait_for("#queue tbody tr:first-child", "third")
    assert "second" in page.focused()
    page.press(Keys.ENTER)
    page.wait_for("#diagnosis", f"job {first}")
    page.press(Keys.TAB)
    assert "All jobs" in page.focused()


def test_ended_jobs_come_in_pages(page, shed):
    page.driver.get(link_for(shed))
    page.wait_for("#running", "Nothing is running")
    page.look("empty")
    shed.cli("wait", *[shed.submit(f"--name=n{index}n", "--", "true") for index in range(22)])
    page.wait_for("#ended", "n21n")
    page.wait_for("nav", "Older")
    page.click("button[name=older]")
    wait_until(lambda: page.each("#ended tbody th bdi") == ["n1n", "n0n"])
    page.click("button[name=newer]")
    page.wait_for("#ended", "n21n")


def test_signing_in_and_out_and_a_server_that_goes_away(page, team, gate):
    team.listen("--http=127.0.0.1:0")
    ann, ben = team.user("ann"), team.user("ben")
    hidden = ben.submit("--name=private", *gate.command)
    gate.wait_for_job()
    link = link_for(ann)
    page.driver.get(link)
    page.wait_for(".device", "Another user's job")
    page.wait_for("#viewer", "ann")
    assert "private" not in page.driver.page_source
    page.driver.get(link.split("#")[0] + f"#job={hidden}")
    page.wait_for("h1", f"There is no job '{hidden}'")

    page.click("#sign-out")
    page.driver.get(link)
    page.wait_for(".problem", "This link has been used")
    page.look("sign-in")
    page.click("#token")
    page.press(f"trainshed login {team.address} {ben.env['TRAINSHED_TOKEN']}", Keys.ENTER)
    page.wait_for("#running", "private")
    assert "tsd_" not in page.driver.execute_script("return JSON.stringify(localStorage)")
    team.cli("user", "revoke", "ben")
    page.wait_for(".problem", "revoked")
    assert "private" not in page.driver.page_source

    page.driver.get(link_for(ann))
    page.wait_for("#viewer", "ann")
    team.cli("server", "stop")
    page.wait_for("#trouble", "does not answer")


def test_off_loopback_the_page_has_tls(page, shed):
    shed.start("--http=0.0.0.0:0")
    trust = ssl.create_default_context(cafile=shed.home / "tls/certificate.pem")
    trust.check_hostname = False
    assert Visitor(shed, trust).ask("/healthz").status == 200
    page.driver.get(link_for(shed))
    # As someone would who has compared the fingerprint.
    page.click("#details-button")
    wait_until(lambda: page.each("#proceed-link", "node.checkVisibility()") == [True])
    page.click("#proceed-link")
    page.wait_for(".device", "Host memory")
    assert page.driver.current_url.startswith("https://127.0.0.1:")


def test_a_job_on_several_nodes_opens_at_the_rank_that_failed(page, tmp_path):
    shed = Shed(tmp_path)
    with Cluster(tmp_path / "cluster") as cluster:
        for number in range(3):
            cluster.add_node(f"gpu-box-{number}")
        release = Release(cluster, {"jobs": {"memory": "256Mi"}})
        release.login(shed, "ann")
        script = (
            'echo "I am $NODE_RANK"; [ $NODE_RANK = 2 ] || exec sleep 600; sleep 1; kill -SEGV $$'
        )
        job_id = shed.submit("--nodes=3", "--retries=0", "--", "sh", "-c", script)
        shed.wait(job_id)
        address = cluster.forward(release.http_port)
        page.driver.get(re.sub("//[^/]+", f"//{address}", link_for(shed, job_id), count=1))
        page.wait_for("#diagnosis", "Rank 2 on node gpu-box-")
        page.wait_for(".log", "I am 2")
        page.click("#attempts summary")
        assert page.each(".ranks td:last-child") == ["stopped", "stopped", "native_crash"]
        page.look("ranks")
        page.click("button[name=rank][value='rank 1']")
        page.wait_for(".log", "I am 1")
