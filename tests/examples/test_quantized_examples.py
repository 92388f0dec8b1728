import re

import pytest

from examples import finetune_lora, perplexity


@pytest.mark.hub
def test_granites_loss_falls(capsys):
    finetune_lora.main(["--layer=1", "--steps=20", "--tokens=512"])
    first, last = map(float, re.findall(r"training loss (\S+)", capsys.readouterr().out))
    assert last < first


@pytest.mark.hub
def test_eight_bits_stay_nearer_to_granite_than_four(capsys):
    perplexity.main(["--formats", "int8", "mxfp4", "--tokens=64"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    bfloat16, int8, mxfp4 = (float(row[2]) for row in rows)
    assert 0 == bfloat16 < int8 < mxfp4 / 4
