"""The manual's shell, Python and SQL examples run.

A page is run from the top, in a folder that holds the sample files and a store as `make demo` leaves it. Pages are
for look-up, so an example that fails after those above it may also stand alone: in a fresh folder with no store, or
with the demo's. Every hub model is a tiny one, the built-in datasets and the studies are small, and every server is
a local one.
"""

import csv
import itertools
import os
import re
import shutil
import subprocess
import warnings
from contextlib import ExitStack
from pathlib import Path

import huggingface_hub
import manual
import pytest
import sample_files
from entailment_tools import save_entailment_model
from judge_tools import save_judge
from serving import served
from store_tools import command
from support import SMOL
from tiny_models import save_encoder, save_model

import analyses
import featurestore
import ingest
from ingest.options import BaselineOptions

# A command or Python example that matches is not run. test_docs.py still checks its flags.
NOT_RUN = {
    "needs S3": r"s3://\w",
    "needs Dask or Slurm": r"--workers|--scheduler|\b(workers|scheduler)=",
    "needs a GPU": r"\bcuda\b",
    "needs a model that can do sums": r"cot_generated",
    "never ends": r"^featurestore serve",
    "is another program": r"^(make|docker|pip|pytest|python|source|export|cd|jq|head|\.venv/\S+) ",
}
CHAINS = {"cot_chains": 24, "logic_chains": 24, "arithmetic": 48, "capitals": 48}
HUB_MODEL = re.compile(r"""(?:--model |model="|from_pretrained\(")(\w[\w.-]*/[\w.-]+)""")
JUDGE = re.compile(r"--judge (\w[\w.-]*/[\w.-]+)")
SERVER = re.compile(r"(?:http://)?[\w.-]+:8000\b")


def is_run(code):
    return not any(re.search(pattern, code) for pattern in NOT_RUN.values())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The working folder. It holds a tiny model under each hub id, and a folder goes before the hub."""
    home = tmp_path_factory.mktemp("examples") / "home"
    real_run, real_generate, real_study = ingest.run, ingest.generate, analyses.study

    def small_run(dataset, **options):
        return real_run(dataset, **{"n": CHAINS.get(str(dataset)), **options})

    def small_study(store, name, **options):
        few = {"layers": "12,18"} if name == "audit" else {"stride": 14}
        return real_study(store, name, **{**few, "bootstrap": 100, **options})

    def small_generate(data, **options):
        """A tiny model is always wrong, so it is given responses to the demo's questions, of which half are right."""
        if "questions.csv" not in str(data):
            return real_generate(data, **options)
        rows = list(csv.DictReader(Path(data).read_text(encoding="utf-8").splitlines()))[::6]
        rows = [row | {"said": "Nobody" if at % 2 else row["answer"]} for at, row in enumerate(rows)]
        kept = {
            name: value for name, value in options.items() if name in ("store", "model", "name", "dry_run")
        }
        return real_generate(rows, response="said", **{"name": "questions", **kept})

    model = save_model(home.with_name("model"), decoder_layers=28, width=16)
    for name in {SMOL, *HUB_MODEL.findall("\n".join(manual.PAGES.values()))}:
        shutil.copytree(model, home / name)
    for seed, name in enumerate(sorted(set(JUDGE.findall("\n".join(manual.PAGES.values()))))):
        assert not (home / name).exists(), f"{name} is also a --model. Name another judge."
        save_judge(home / name, seed=seed)
    save_encoder(home / BaselineOptions().encoder)
    save_entailment_model(home / BaselineOptions().entailment)
    shutil.copytree(manual.ROOT / "examples", home / "examples")
    sample_files.write_files(home)
    shutil.copytree(home, home.with_name("empty"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setitem(vars(ingest), "run", small_run)
        patch.setitem(vars(ingest), "generate", small_generate)
        patch.setitem(vars(analyses), "study", small_study)
        for name in ("cot_chains", "arithmetic", "capitals"):
            ingest.run(name, model=SMOL)
        ingest.generate("examples/questions.csv", model=SMOL)
        shutil.copytree(home, home.with_name("demo"))
        yield home


class Reader(ExitStack):
    """Someone who types a page's examples in turn."""

    def __init__(self, home):
        super().__init__()
        self.home, self.variables, self.url, self.job = home, {}, None, ""

    def start(self, folder):
        self.close()
        os.chdir(self.home.parent)
        shutil.rmtree(self.home)
        os.chdir(shutil.copytree(self.home.with_name(folder), self.home))
        self.url = None
        self.variables = {"analyses": analyses, "featurestore": featurestore, "ingest": ingest}
        self.variables |= {"__name__": "__main__", **sample_files.variables()}
        if folder == "demo":
            self.variables["store"] = featurestore.open()

    def local(self, code):
        """With the address of a server of ./store in place of any on port 8000."""
        if SERVER.search(code) and not self.url:
            self.url = self.enter_context(served(featurestore.open(), with_model=True)).url
        return SERVER.sub(lambda _: self.url, code)

    def run(self, example):
        if example.language == "python":
            code = "\n" * example.line + example.code  # so that a traceback has the page's line numbers
            if is_run(code):
                exec(compile(self.local(code), manual.ROOT / example.page, "exec"), self.variables)
            else:
                compile(code, example.page, "exec")
        elif example.language == "sql":
            featurestore.open().sql(example.code)
        for words in example.commands():
            if is_run(" ".join(words)):
                self.shell(*map(self.local, words))

    def shell(self, program, *words):
        arguments = list(itertools.takewhile(lambda word: word != ">", words))
        assert program in (*manual.PROGRAMS, "curl"), f"{program} is not ours. Add it to NOT_RUN."
        output = self.curl(arguments) if program == "curl" else command(program, *arguments).stdout
        if ">" in words:
            Path(words[-1]).write_text(output, encoding="utf-8")

    def curl(self, arguments):
        """Only ever to the local server. `ID` stands for the job that was last started."""
        assert self.url and any(word.startswith(self.url) for word in arguments), "Ask a server on port 8000."
        if not shutil.which("curl"):
            pytest.skip("needs curl")
        arguments = [word.replace("/jobs/ID", f"/jobs/{self.job}") for word in arguments]
        done = subprocess.run(
            ["curl", "-q", "-sS", "--fail-with-body", "--noproxy", "*", *arguments],
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == 0, done.stderr + done.stdout
        if started := re.match(r'\{"id":"([^"]+)"', done.stdout):
            self.job = started[1]
        return done.stdout

    def follow(self, example):
        """None if the example runs, else why it did not, from each start."""
        faults = []
        for folder in (None, "empty", "demo"):
            if folder:
                self.start(folder)
            try:
                return self.run(example)
            except Exception as error:
                faults.append(f"  {folder or 'in turn'}: {type(error).__name__}: {str(error)[-400:].strip()}")
        return "\n".join([f"{example.page}:{example.line} fails.", *faults])


def faults_of(examples, home):
    with Reader(home) as reader, warnings.catch_warnings():
        warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)
        reader.start("demo")
        return [fault for example in examples if example.is_run and (fault := reader.follow(example))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page == "docs/tutorial.md" else pytest.mark.slow)
        for page in manual.PAGES
        if manual.examples(page)
    ],
)
def test_the_examples_run(page, home, one_thread):
    if faults := faults_of(manual.examples(page), home):
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "code", "cause"),
    [
        ("sh", "featurestore ls && featurestore auc --train final \\\n  --layer 99  # too deep", "99"),
        ("console", "$ ingest run --dataset absent.csv\nIt's stored.", "absent.csv"),
        ("sh", "feature-store ls", "not ours"),
        ("python", "store.selected()", "selected"),
        ("sql", "SELECT colour FROM examples", "colour"),
    ],
)
def test_a_broken_example_is_reported(home, language, code, cause):
    [fault] = faults_of([manual.Example("page.md", 1, language, code, True)], home)
    assert cause in fault
