"""`python -m labkit.bench.recording`: starts the recorder, which lives beside the notebooks whose sweeps it runs."""

from runpy import run_module

if __name__ == "__main__":
    run_module("labkit.notebook.recorder", run_name="__main__", alter_sys=True)
