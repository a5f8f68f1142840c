"""A site's pods, played by processes on this machine. tests/cluster/test_pods.py has real ones, and torch."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fedkeel.api import Site
from fedkeel.scripts.pods import running
from fedkeel.scripts.pods.first import OtherPods, dismiss_other_pods
from fedkeel.scripts.pods.messages import Hello, Link, Start
from fedkeel.scripts.pods.running import RunningOnPods
from fedkeel.usercode import ScriptFailed
from fedkeel_operator.manifests.gathering import is_not_listening
from tests.builders import wait_until
from tests.scripts.conftest import write_script

OTHER_POD = """
import sys
from fedkeel.collaborator import other_pod
other_pod._GRACE_SECONDS = 0.1
number, port, *words = sys.argv[1:]
first_pod = ("127.0.0.1", int(port))
other_pod.OtherPod(site="a", number=int(number), first_pod=first_pod, words=words, code=None).serve()
"""
COMMAND = ["sh", "-c", 'echo "$1" >told-$RANK; echo $$ >pid-$RANK; . ./rank-$RANK', "sh"]
TOLD = "$(PET_NODE_RANK) of $(PET_NNODES) at $(MASTER_ADDR):$(MASTER_PORT) in $(FEDKEEL_SITE_INDEX)"
STAYS = "exec sleep 600"


class Pods:
    """A site of three pods, whose first is the test itself."""

    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.others = {number: self.start_other(number) for number in (1, 2)}

    def start_other(self, number):
        arguments = [str(number), str(self.port), *COMMAND, TOLD]
        return subprocess.Popen([sys.executable, "-c", OTHER_POD, *arguments], cwd=self.folder)

    def start_command(self, *scripts):
        """Run one shell script on each pod."""
        for rank, script in enumerate(scripts):
            (self.folder / f"rank-{rank}").write_text(script)
            (self.folder / f"pid-{rank}").write_text("")
        site = Site(name="a", index=4, count=5, seed=0, config={}, cache_dir=self.folder)
        command = RunningOnPods([*COMMAND, TOLD], self.folder, {}, site, OtherPods.gather(3, port=self.port))
        return command, [int(wait_until((self.folder / f"pid-{rank}").read_text)) for rank in range(3)]


@pytest.fixture
def pods(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_REPORT_SECONDS", 0.1)
    pods = Pods(tmp_path)
    yield pods
    for process in pods.others.values():
        process.kill()
        process.wait()


def failure_of(command, pids):
    """Return the attempt's message, once none of these processes is left."""
    with pytest.raises(ScriptFailed) as failure:
        wait_until(command.receive)
    command.kill()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    return str(failure.value)


def test_a_command_that_ends_on_any_pod_fails_the_attempt_and_starts_again_on_all(pods):
    host = socket.gethostname()
    message = failure_of(*pods.start_command(STAYS, STAYS, "exit 3"))
    assert message == f"the command on pod 2 ({host}) exited with code 3; see the site's logs"
    told = [(pods.folder / f"told-{rank}").read_text() for rank in range(3)]
    port = int(told[0].split(":")[1].split()[0])
    assert told == [f"{rank} of 3 at 127.0.0.1:{port} in 4\n" for rank in range(3)]

    message = failure_of(*pods.start_command("exit 4", STAYS, STAYS))
    assert message.endswith("exited with code 4")

    command, pids = pods.start_command(STAYS, STAYS, STAYS)
    # A pod's processes all end together.
    pods.others[1].kill()
    pods.others[1].wait()
    psutil.Process(pids.pop(1)).kill()
    assert failure_of(command, pids) == f"pod 1 ({host}) was lost; see the site's logs"

    pods.others[1] = pods.start_other(1)
    command, _ = pods.start_command("exit 0", "sleep 1; touch saved", "exit 0")
    command.close(60)
    assert (pods.folder / "saved").exists()
    dismiss_other_pods(3, port=pods.port)
    assert [process.wait(60) for process in pods.others.values()] == [0, 0]


def test_strays_are_told_nothing_and_the_probe_fails_until_the_sites_own_pod_has_come(monkeypatch):
    monkeypatch.setenv("FEDKEEL_POD_GROUP", "ours")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    probe = is_not_listening(address[1])
    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(OtherPods.gather, 2, port=address[1], timeout_seconds=60)
        wait_until(lambda: subprocess.call(probe) == 1)
        for hello in (Hello("theirs", 1, "h"), Hello("ours", 2, "h"), Hello("ours", 0, "h")):
            with socket.create_connection(address, 60) as stray:
                Link(stray).send(hello)
                assert stray.recv(1) == b""
                assert not gathering.done()
        for junk in (b"GET / HTTP/1.1\n", b"\xff\n", b"[" * 4096):
            with socket.create_connection(address, 60) as stray:
                stray.sendall(junk)
                assert stray.recv(1) == b""
        with socket.create_connection(address) as connection:
            own = Link(connection)
            own.send(Hello("ours", 1, "h"))
            others = gathering.result()
            others.start(site_index=0, site_count=1)
            assert isinstance(own.receive(60), Start)
            assert subprocess.call(probe) == 0
            others.close()


def test_neither_an_empty_object_nor_a_line_that_trickles_in_is_a_message():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as stray,
        server.accept()[0] as connection,
        ThreadPoolExecutor() as pool,
    ):
        link = Link(connection)
        stray.sendall(b"{}\n")
        assert link.receive(60) is None

        receiving = pool.submit(link.receive, 0.2)
        for _ in range(1000):
            stray.sendall(b" ")
            time.sleep(0.02)
            if receiving.done():
                break
        assert receiving.done()


def test_a_local_run_gives_every_site_one_pod_and_says_so(project):
    write_script(
        project.folder,
        """
        assert os.environ["MASTER_PORT"]
        site = fedkeel.connect({"w": np.zeros(1)})
        for task in site.tasks():
            site.finish(Result(model={"w": task.model["w"] + int(sys.argv[1])}))
        """,
    )
    learner = {"command": ["python", "train.py", "$(WORLD_SIZE)"]}
    project.write(None, learner=learner, sites=[{"name": "a", "pods": 4}, "b"], rounds=1)
    shown = project.finish(project.start())
    assert "ignores `pods` and starts the command once for a." in shown
    assert project.model()["w"] == [1]
