"""YOLOX's tools/eval.py, with its flags: the same command as `eyolox eval`."""

from eyolox.cli.main import run_command

if __name__ == "__main__":
    raise SystemExit(run_command("eval"))
