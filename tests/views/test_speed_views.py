import pytest

from labkit import LabkitError, views
from labkit.bench.results import Benchmark, Point, Result
from labkit.records import Launch, Profile, Rates, Roofline, Timeline

PNG = b"\x89PNG"

pytestmark = pytest.mark.filterwarnings("error")


def benchmark_file(folder, *peer_times):
    points = [
        Point("mixtral", "bf16", 2**index, 5, {"labkit": Result(10)} | {name: Result(us) for name, us in times.items()})
        for index, times in enumerate(peer_times)
    ]
    Benchmark(card="Some Card", date="", versions={}, skew=0, ceilings={}, points=points).write(
        folder / "benchmark.json"
    )
    return folder / "benchmark.json"


def test_speedups_count_the_losses_and_the_points_left_out(tmp_path):
    text = repr(views.speedups(benchmark_file(tmp_path, {"a": 12}, {"a": 12, "b": 9}, {})))
    assert "Some Card" in text
    assert "slower at 1 of 2 points" in text
    assert "a peer's: 1." in text


def test_speedups_need_a_peer(tmp_path):
    with pytest.raises(LabkitError, match="both labkit and a peer"):
        views.speedups(benchmark_file(tmp_path, {}))


@pytest.mark.parametrize("count", [0, 1])
def test_kernels_and_roofline_draw_with_one_point_or_none(count):
    launches = tuple(Launch(f"_kernel_{index}", 1, index) for index in range(20))
    assert views.kernels(Profile("Title", "Basis.", (Timeline("bf16", 1, launches),) * count)).png.startswith(PNG)
    assert views.roofline(Roofline("Title", "Basis.", (Rates("bf16", 1, 1, 2, 3, 4),) * count)).png.startswith(PNG)
