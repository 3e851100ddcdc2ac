import pytest

from labkit import LabkitError
from labkit.runs.plan import plan_jobs


def convert(workspace, declaration, text):
    source = workspace.notebook("a", parameters=declaration)
    [job] = plan_jobs([str(source)], {"x": text}, {}, workspace.out)
    return job.parameters["x"]


@pytest.mark.parametrize(
    ("declaration", "text", "expected"),
    [
        ("x: int | None = None", "0", 0),
        ("x: int | None = 3", "None", None),
        ("x: Optional[int] = None", "-1", -1),
        ("x: 'int | None' = None", "", None),
        ("x: str = ''", "007", "007"),
        ("x = 'a=b'", "1e3", "1e3"),
        ("x: str | None = None", "none", "none"),
        ("x: str | None = 'a'", "None", None),
        ("x: str | float | int = 0", "2", 2),
        ("x: typing.Union[str, Optional[float]] = 0", "2", 2.0),
        ("x: float = 1", "2", 2.0),
        ("x = 0.5", "1e-3", 1e-3),
        ("x = -1", "007", 7),
        ("x = True", "false", False),
        ("x: bool = False", "YES", True),
        ("x = [1, 2]", "1,16,64", [1, 16, 64]),
        ("x = (1, 2)", "16", [16]),
        ("x: tuple[float, ...] = ()", "[1, 2]", [1.0, 2.0]),
        ("x: list[str] = []", "bf16, nvfp4", ["bf16", "nvfp4"]),
        ("x: list[str] = []", "['a,b', 'c']", ["a,b", "c"]),
        ("x: list[int] = [1]", "", []),
        ("x: Literal['bf16', 'nvfp4'] = 'bf16'", "NVFP4", "nvfp4"),
        ("x = {'a': 1}", "{'b': 2}", {"b": 2}),
        ("x = None", "3", 3),
        ("x = None", "sample:qwen3", "sample:qwen3"),
        ("%matplotlib inline\r\nx = 2 * 4\r\n", "16", 16),
    ],
)
def test_text_takes_the_declared_type(workspace, declaration, text, expected):
    assert repr(convert(workspace, declaration, text)) == repr(expected)


@pytest.mark.parametrize(
    ("declaration", "text", "message"),
    [
        ("x: int | None = None", "first", "-p x expects int | None, got 'first'"),
        ("x = 1", "1.5", "-p x expects int, got '1.5'"),
        ("x = False", "maybe", "-p x expects bool, got 'maybe'"),
        ("x = [1]", "1,b", "-p x expects list[int], got '1,b'"),
        ("x: Literal['a'] = 'a'", "b", "-p x expects Literal['a'], got 'b'"),
        ("y = 1\nx = = 1", "1", "line 2 of the parameters cell"),
        (None, "1", "a cell tagged 'parameters'"),
    ],
)
def test_what_does_not_fit_is_refused(workspace, declaration, text, message):
    with pytest.raises(LabkitError) as raised:
        convert(workspace, declaration, text)
    assert message in str(raised.value)


def test_a_parameter_goes_only_to_the_notebooks_that_have_it(workspace):
    declarations = {"a": "layer = 1", "b": "layer = ''", "c": "other = 1"}
    sources = [str(workspace.notebook(name, parameters=code)) for name, code in declarations.items()]
    jobs = plan_jobs(sources, {"layer": "0"}, {}, workspace.out)
    assert [job.parameters for job in jobs] == [{"layer": 0}, {"layer": "0"}, {}]


def test_values_and_paths_reach_the_kernel(workspace):
    (workspace.folder / "my données.txt").write_text("near")
    (workspace.folder / "home").mkdir()
    (workspace.folder / "home" / "far.txt").write_text("far")
    source = workspace.notebook(
        "else where/{a}",
        "from sibling import answer",
        "assert (open(near).read(), open(far).read(), layer, note, answer) == ('near', 'far', -1, '-p', 42)",
        "labkit.record('answer', answer); labkit.finish()",
        parameters="near: str = ''\nfar: str = ''\nlayer: int | None = None\nnote = ''",
    )
    source.with_name("sibling.py").write_text("answer = 42")
    settings = ["-p", "near", "my données.txt", "-p", "far", "~/far.txt", "-p", "note", "-p", "-p", "layer", "-1"]
    done = workspace.run(*settings, source, HOME=str(workspace.folder / "home"))
    assert done.returncode == 0, done.stdout
    assert workspace.runs["{a}"]["parameters"]["layer"] == -1
