"""A target that has room, but needs time."""

from pathlib import Path

from jobbridge.contract import NotReady, Target
from tests.simulation.world import START, TARGET, World


def test_the_job_is_accepted_and_waits_there_rather_than_try_the_next_target():
    with World() as world:
        pulling = NotReady("pulling the image")
        world.cloud.errors["launch"] = lambda _: pulling if world.now < START + 600 else None
        job = world.submit([TARGET, Target("second", "simulated", {"zones": ["z"]})])
        world.run(300)
        info = world.info(job)
        assert world.record(job).progress.accepted
        assert (info["state"], info["message"]) == ("Waiting", "pulling the image")
        assert [tried["candidate"] for tried in info["tried"]] == ["cloud, a"]
        world.run()
        assert world.info(job)["state"] == "Succeeded"
        assert [machine.zone for machine in world.machines(job)] == ["a"]
        logged = Path(world.home.job_dir(job), "simulated_exception.log").read_text()
        assert logged.count("Traceback") == 1, "the one error was raised hundreds of times"
