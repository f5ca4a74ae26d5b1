import json
import os

import nltk
import pytest
import torch
import toy

import sfdiff
import train
from bench import gpt


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """A private cache, and a tagger for the toy language in the format of NLTK's."""
    home = tmp_path_factory.mktemp("home")
    package = "averaged_perceptron_tagger_eng"
    folder = home / "taggers" / package
    folder.mkdir(parents=True, mode=0o700)
    parts = {"weights": {}, "tagdict": toy.PENN, "classes": ["DT"]}
    for name, contents in parts.items():
        file = folder / f"{package}.{name}.json"
        file.write_text(json.dumps(contents))
        file.chmod(0o600)
    os.environ.update(NLTK_DATA=str(home), SFDIFF_CACHE=str(home / "cache"), OMP_NUM_THREADS="1")
    nltk.data.path[:] = [str(home)]  # NLTK read the variable when it was imported
    os.environ["PYTHONIOENCODING"] = "utf-8"
    torch.set_num_threads(1)


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "stories.txt"
    path.write_text("\n<|endoftext|>\n".join(toy.stories(60)) + "\n")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def fit(text_file, out):
    """Runs train.py in this process. Later flags override earlier ones."""

    def fit(*flags):
        train.main(list(map(str, ["--data", text_file, "--out", out, "--preset", "tiny", *flags])))

    return fit


@pytest.fixture
def model():
    return toy.random_model()


@pytest.fixture
def baseline():
    torch.manual_seed(0)
    model = gpt.GPT(32, 2, toy.TAGS)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model


@pytest.fixture(scope="session")
def bundled():
    return sfdiff.load()
