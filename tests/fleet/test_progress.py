from latentmill.core.episode import EpisodeRef
from latentmill.fleet.progress import Progress, RunProgress


def test_a_run_is_at_100_percent_only_once_its_last_episode_has_ended():
    run = RunProgress(dict.fromkeys("abcd", 10))
    run.start_round([[EpisodeRef(name, ()) for name in "abcd"]])
    assert [run.total({0: Progress(share=1, episodes=done)}).percent for done in (3, 4)] == [99, 100]
