"""Parsing that all commands share."""

import pytest

from eyolox.cli.main import main, run_command


@pytest.mark.parametrize(
    ("command", "arguments", "flag"),
    [
        ("train", "--out A --out B", "--out"),
        ("train", "--fast flip_prob 0 --no-fast", "--fast/--no-fast"),
        ("compare", "a b -b 2 --batch-size=2", "-b/--batch-size"),
        ("check", "A --json --json", "--json"),
        ("eval", "--size 64 --tsize 96", "--size/--tsize"),
        ("predict", "a.jpg --conf 0.1 b.jpg --conf 0.2", "--conf"),
        ("export", "-c a.pth -c b.pth", "-c/--ckpt"),
        ("info", "-n yolox-s --name yolox-m", "-n/--name"),
        ("upstream_tools.demo", "image --path a --path b", "--path"),
    ],
)
def test_repeated_flag_is_rejected(command, arguments, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command(command, arguments.split())
    assert f"argument {flag}: may be specified only once" in capsys.readouterr().err


def test_positional_arguments_may_surround_flags(monkeypatch):
    calls = []
    monkeypatch.setattr("eyolox.training.api.train", lambda **options: calls.append(options))
    assert main(["train", "flip_prob", "0", "--fast", "ema", "False"]) == 0
    assert (calls[0]["overrides"], calls[0]["fast"]) == (["flip_prob", "0", "ema", "False"], True)
