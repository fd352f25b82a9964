"""YOLOX's tools/train.py, with its flags: the same command as `eyolox train`."""

from eyolox.cli.main import run_command

if __name__ == "__main__":
    raise SystemExit(run_command("train"))
