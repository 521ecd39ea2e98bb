"""Every task of the project: `nox --list`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "typecheck", "tests"]
nox.options.reuse_venv = "yes"

PACKAGES = sorted(path.parent for path in Path("packages").glob("*/pyproject.toml"))
TORCH = os.environ.get("NEAROPS_TORCH", "torch")  # a requirement, such as torch==2.13.0
TEST_TOOLS = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]["test"]
BUILD_TOOLS = ["scikit-build-core>=1.0", "cmake>=3.26", "ninja"]
SMOKE_TEST = Path("recipe/smoke.py").resolve()
SPILLS = Path("tests/native/spills.py").resolve()

# Each torch, with a Python that conda-forge has built it for.
TORCHES = {"2.10": "3.10", "2.11": "3.12", "2.12": "3.11", "2.13": "3.12", "2.14": "3.13"}
TOOLKITS = ["none", "12.1", "12.6", "12.9", "13.0", "13.2"]
# Without a GPU, a toolkit's wheels offer only the CPU code that "none" is tested on in full. These tests show
# that they load, that every operator gives the right values there, and that the toolkit rounds as it should.
BINARY_TESTS = "recorded_vectors or (against_reference and float32) or test_abi or build_info or nvcc_rounds"
EVERY_ARCHITECTURE = {"13.0": "7.5;8.0;8.9;9.0;10.0;12.0"}


def pip(
    session: nox.Session,
    *arguments: str | Path,
    python: str | Path = "python",
    env: dict[str, str] | None = None,
) -> None:
    """Run pip quietly, by default in the session's own environment."""
    session.run(python, "-m", "pip", "-q", *arguments, env=env, external=True)


def build_wheels(
    session: nox.Session,
    name: str,
    python: str | Path = "python",
    env: dict[str, str] | None = None,
    checkout: Path = Path(),
) -> list[str]:
    """Build every package of a checkout, incrementally, under build/<name>."""
    root = Path("build", name).resolve()
    shutil.rmtree(root / "wheels", ignore_errors=True)
    pip(session, "install", *BUILD_TOOLS, python=python)
    for package in sorted(checkout.resolve().glob("packages/*")):
        options = ["--no-deps", "--no-build-isolation", f"--config-settings=build-dir={root / package.name}"]
        pip(session, "wheel", *options, "-w", root / "wheels", package, python=python, env=env)
    return sorted(map(str, (root / "wheels").glob("*.whl")))


def default_wheels(session: nox.Session) -> list[str]:
    """Build the checkout. Sessions share one builder, since a new one would make the build start afresh."""
    builder = Path(".nox/default-builder").resolve()
    if not builder.exists():
        session.run(sys.executable, "-m", "venv", builder, external=True)
    env = {"SKBUILD_CMAKE_DEFINE": f"CMAKE_CUDA_COMPILER_LAUNCHER={SPILLS}"}
    return build_wheels(session, "default", builder / "bin" / "python", env)


def install_project(session: nox.Session, *tools: str) -> None:
    """Install torch, some tools, and the packages as they are in the checkout."""
    session.install(TORCH, *tools)
    session.install("--force-reinstall", "--no-deps", *default_wheels(session))


@nox.session
def tests(session: nox.Session) -> None:
    """Build the packages and run the tests, those for CUDA too where there is a GPU."""
    install_project(session, *TEST_TOOLS)
    session.run("pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the CUDA tests alone, then those past 2^31 elements, which need an 80 GB card."""
    install_project(session, *TEST_TOOLS)
    session.run("pytest", "-q", "-n", "8", "-m", "cuda and not large")
    session.run("pytest", "-q", "-m", "large")


@nox.session
def other_cards(session: nox.Session) -> None:
    """Run the CUDA tests as on a 99 KB card without clusters, then on the code that an A100 runs."""
    tests = ["pytest", "-q", "-n", "8", "-m", "cuda and not large"]
    install_project(session, *TEST_TOOLS)
    session.run(*tests, "--card", "4090")
    wheels = build_wheels(session, "sm80", env={"TORCH_CUDA_ARCH_LIST": "8.0+PTX"})
    session.install("--force-reinstall", "--no-deps", *wheels)
    session.run(*tests)


@nox.session
def programs(session: nox.Session) -> None:
    """Run other people's packages on ours. Later releases of transformers break DiNAT themselves."""
    install_project(session, *TEST_TOOLS, "transformers==4.53.3", "fvcore", "torchrl")
    session.run("pytest", "-q", *Path("tests").glob("*/real_programs.py"), *session.posargs)


@nox.session(python=False)
def spills(session: nox.Session) -> None:
    """Check the spills of the kernels that `tests` built. `nox -s spills -- --record` accepts them."""
    session.run(SPILLS, "build/default", *session.posargs)


@nox.session
@nox.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def sanitize(session: nox.Session, tool: str) -> None:
    """Run the kernels' tests under compute-sanitizer, which must see each tensor's own allocation."""
    install_project(session, *TEST_TOOLS)
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--launch-timeout", "300"]
    command = ["python", "-m", "pytest", "-q", "-m", "cuda and kernels", *session.posargs]
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool in ("memcheck", "initcheck") else {}
    if tool == "synccheck":
        # The tool's own count of barriers is too low. The RNN's clusters need so many that room for them in
        # every kernel would fill the card.
        clusters = ["kns=persistent_cu", "kns=resident_cu"]
        only = [f"--kernel-name={name}" for name in clusters]
        session.run(*sanitizer, *only, "--num-cuda-barriers=65536", *command, "tests/rnn", external=True)
        sanitizer += ["--num-cuda-barriers=1024", *(f"--kernel-name-exclude={name}" for name in clusters)]
    sanitizer += [] if tool == "initcheck" else ["--kernel-name", "kns=nearops"]
    session.run(*sanitizer, *command, env=env, external=True)


@nox.session
def bench(session: nox.Session) -> None:
    """Check and time the benchmark rows: `nox -s bench -- --help`."""
    install_project(session, "numpy", "scipy", "fpsample", "torchrl")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style. `nox -s lint -- --fix` mends what it can."""
    session.install("ruff==0.17.8", "clang-format==23.1.5")
    fix = "--fix" in session.posargs
    session.run("ruff", "format", *([] if fix else ["--check"]))
    session.run("ruff", "check", *session.posargs)
    patterns = ["*.h", "*.cpp", "*.cu", "*.cuh"]
    native = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard", *patterns], text=True
    ).split()
    session.run("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *native, log=False)


def stage_sources(session: nox.Session) -> Path:
    """Lay the Python sources out as they are installed, each package with its copy of the run-time."""
    stage = Path(session.create_tmp(), "sources")
    shutil.rmtree(stage, ignore_errors=True)
    for package in PACKAGES:
        shutil.copytree(package / "src", stage, dirs_exist_ok=True)
    for family in (stage / "nearops").iterdir():
        shutil.copytree("shared/python", family / "_runtime")
    return stage.resolve()


@nox.session
def typecheck(session: nox.Session) -> None:
    """Run mypy on the packages' sources."""
    session.install(TORCH, "mypy==2.5.0", "numpy")
    stage = stage_sources(session)
    session.run("mypy", stage, env={"MYPYPATH": str(stage)})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/manual."""
    session.install("mkdocs<2", "mkdocstrings[python]")
    session.run("mkdocs", "build", "--strict", env={"PYTHONPATH": str(stage_sources(session))})


@nox.session
def build(session: nox.Session) -> None:
    """Build an sdist of each package, or of those named, and a wheel from that, into dist."""
    session.install("build")
    for name in session.posargs or [package.name for package in PACKAGES]:
        session.run("python", "-m", "build", "--outdir", "dist", f"packages/{name}")


@nox.session(reuse_venv=False)
def release(session: nox.Session) -> None:
    """Build a tag's sdist and repaired wheel into dist, and run the wheel: `nox -s release -- psa-v0.2.0`."""
    name, _, version = "".join(session.posargs).rpartition("-v")
    folder = Path("packages", name)
    if not (folder / "CMakeLists.txt").exists():
        session.error("name a family and its version: nox -s release -- psa-v0.2.0")
    if (actual := nox.project.load_toml(folder / "pyproject.toml")["project"]["version"]) != version:
        session.error(f"the tag says {version}, but {name} is at {actual}")
    session.install("build", "auditwheel", "patchelf")
    built = Path(session.create_tmp(), "built")
    shutil.rmtree("dist", ignore_errors=True)
    session.run("python", "-m", "build", "--outdir", built, folder)
    session.run("auditwheel", "repair", "--exclude", "libtorch.so", "-w", "dist", *built.glob("*.whl"))
    shutil.copy(next(built.glob("*.tar.gz")), "dist")
    clean = built.with_name("clean")
    session.run("python", "-m", "venv", clean)
    pip(session, "install", TORCH, *Path("dist").glob("*.whl"), python=clean / "bin" / "python")
    session.run(clean / "bin" / "python", "-I", SMOKE_TEST, name, external=True)


@nox.session(reuse_venv=False)
def installs(session: nox.Session) -> None:
    """Install the committed code in each documented way, with pip and with uv, for the CPU."""
    session.install(TORCH, "numpy", "build", "uv")
    url, outside = f"git+{Path.cwd().as_uri()}", Path(tempfile.mkdtemp())
    env = {"NEAROPS_CUDA": "0"}
    session.run("python", "-m", "build", "--sdist", "--outdir", outside, "packages/psa", silent=True)
    ways = ["./packages/psa", f"{url}#subdirectory=packages/psa", *map(str, outside.iterdir()), ".", url]
    everything = [
        "nearops",
        *(nox.project.load_toml(path / "pyproject.toml")["project"]["name"] for path in PACKAGES),
    ]
    for installer in (["python", "-m", "pip"], ["uv", "pip"]):
        for way in ways:
            session.run("uv", "pip", "uninstall", *everything, silent=True)
            session.run(*installer, "install", way, env=env, silent=True)
            session.run("python", SMOKE_TEST, "psa")
    session.run("python", "-m", "pip", "install", ".[natten,pointops]", env=env, silent=True)
    session.run("uv", "pip", "uninstall", "nearops-rnn")
    session.run("python", SMOKE_TEST, *(package.name for package in PACKAGES if package.name != "rnn"))
    shutil.rmtree(outside)


@nox.session(venv_backend="micromamba")
def conda(session: nox.Session) -> None:
    """Build the recipe into build/channel, then install one package alone from there and run it.

    It builds the CPU variant; `nox -s conda -- --variant cuda_compiler_version=12.9` builds one for CUDA.
    """
    session.conda_install("rattler-build", channel="conda-forge")
    channel, prefix = Path("build/channel").resolve(), Path(session.create_tmp(), "user").resolve()
    options = session.posargs or ["--variant", "cuda_compiler_version=None"]
    shutil.rmtree(channel, ignore_errors=True)  # or else an older nearops-shared of this version may be taken
    local = Path(shutil.copytree("recipe", prefix.with_name("recipe"), dirs_exist_ok=True), "recipe.yaml")
    text = re.sub(r"  git: .*\n  tag: .*", f"  path: {Path.cwd()}", local.read_text())
    local.write_text(text.replace("REPOSITORY_URL", Path.cwd().as_uri()))
    session.run("rattler-build", "build", "-r", local, "--output-dir", channel, *options)
    shutil.rmtree(prefix, ignore_errors=True)
    sources = ["-c", channel.as_uri(), "-c", "conda-forge"]
    session.run("micromamba", "create", "-qy", "-p", prefix, *sources, "nearops-psa", external=True)
    session.run(prefix / "bin" / "python", SMOKE_TEST, "psa", external=True)


@nox.session(venv_backend="micromamba", python="3.11")  # conda-smithy needs packages that lag behind Python
def recipe(session: nox.Session) -> None:
    """Lint the recipe as conda-forge does, but for the checks that ask its servers."""
    session.conda_install("conda-smithy", channel="conda-forge")
    session.run("conda-smithy", "lint", "recipe")


@nox.session
def arm(session: nox.Session) -> None:
    """Cross-compile for aarch64, and run the tests of values under qemu.

    It needs micromamba, and Debian's qemu-user and g++-aarch64-linux-gnu.
    """
    python = environment(session, "arm-python", "--platform", "linux-aarch64", "python=3.11") / "python"
    site = Path("build/arm/site").resolve()
    shutil.rmtree(site, ignore_errors=True)
    wheels = build_wheels(session, "arm", env={"NEAROPS_CUDA": "0", "CXX": "aarch64-linux-gnu-g++"})
    pip(session, "install", "--target", site, "--no-deps", *wheels)
    session.install("uv")  # since pip would choose torch's dependencies for this machine
    target = ["--target", site, "--python-version", "3.11", "--python-platform", "aarch64-manylinux_2_28"]
    session.run("uv", "pip", "install", "-q", *target, "torch==2.10.0", "numpy", "pytest", "hypothesis")
    fill_a_gpu = "most-rows or several-turns"  # each of these takes minutes to emulate
    chosen = f"recorded_vectors or (against_reference and tuned and not ({fill_a_gpu}))"
    tests = ["tests/contract/test_values.py", "-k", chosen]
    emulated = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", python, "-m", "pytest", "-q"]
    session.run(*emulated, *(session.posargs or tests), env={"PYTHONPATH": str(site)}, external=True)


def environment(session: nox.Session, name: str, *specs: str) -> Path:
    """Give the bin folder of a conda environment that the matrix's cells share, making it if need be."""
    prefix = Path(".nox", name).resolve()
    if not (prefix / "bin").exists():
        session.run("micromamba", "create", "-qy", "-c", "conda-forge", "-p", prefix, *specs)
    return prefix / "bin"


def torch_environment(session: nox.Session, torch: str, from_pypi: bool) -> Path:
    """Give the Python of the environment for one torch. From PyPI, it is for the caller to install that."""
    specs = [f"python={TORCHES[torch]}", "pip", *([] if from_pypi else [f"pytorch-cpu={torch}"])]
    return environment(session, f"torch-{torch}", *specs) / "python"


@nox.session(python=False)
def oldest(session: nox.Session) -> None:
    """Run the tests that depend on torch's version under the oldest one, on the build that `tests` uses."""
    python = torch_environment(session, next(iter(TORCHES)), from_pypi=False)
    pip(session, "install", *TEST_TOOLS, python=python)
    pip(session, "install", "--force-reinstall", "--no-deps", *default_wheels(session), python=python)
    chosen = (
        "recorded_vectors or derivatives or test_torch or test_abi or test_packages or releases or upgrades"
    )
    session.run(
        python, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "-k", chosen, *session.posargs
    )


@nox.session(python=False)
def record(session: nox.Session) -> None:
    """Record a release's API and stored models in tests/releases: `nox -s record -- <commit>`."""
    if len(session.posargs) != 1:
        session.error("name the released commit: nox -s record -- <commit>")
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", *session.posargs], text=True).strip()
    checkout = Path("build", f"release-{commit}", "checkout")
    shutil.rmtree(checkout, ignore_errors=True)
    session.run("git", "clone", "-q", ".", checkout)
    session.run("git", "-C", checkout, "checkout", "-q", commit)
    python = torch_environment(session, next(iter(TORCHES)), from_pypi=False)
    wheels = build_wheels(session, f"release-{commit}", python, {"NEAROPS_CUDA": "0"}, checkout)
    pip(session, "install", "--force-reinstall", "--no-deps", *wheels, python=python)
    session.run(python, "-m", "tests.releases.record", f"tests/releases/{commit}")


def toolkit(session: nox.Session, cuda: str) -> dict[str, str]:
    """Give the environment variables that choose one toolkit."""
    if cuda == "none":
        return {"NEAROPS_CUDA": "0"}
    wanted = [f"cuda-nvcc-impl={cuda}", f"cuda-version={cuda}", "cuda-cudart-static", "cuda-cccl"]
    return {"NEAROPS_CUDA": "1", "CUDACXX": str(environment(session, f"nvcc-{cuda}", *wanted) / "nvcc")}


_wheels_by_toolkit: dict[str, list[str]] = {}


def toolkit_wheels(session: nox.Session, cuda: str) -> list[str]:
    """Build the packages with one toolkit, once in a run of nox."""
    if cuda not in _wheels_by_toolkit:
        env = toolkit(session, cuda)
        if cuda in EVERY_ARCHITECTURE:
            env["TORCH_CUDA_ARCH_LIST"] = EVERY_ARCHITECTURE[cuda]
        python = environment(session, "builder", "python=3.12", "pip") / "python"
        _wheels_by_toolkit[cuda] = build_wheels(session, f"cuda-{cuda}", python, env)
    return _wheels_by_toolkit[cuda]


@nox.session(python=False)
@nox.parametrize("torch", list(TORCHES))
@nox.parametrize("cuda", TOOLKITS)
def matrix(session: nox.Session, cuda: str, torch: str) -> None:
    """Test the wheels of each CUDA toolkit under each torch, on the GPU where there is one."""
    has_gpu = shutil.which("nvidia-smi") is not None
    python = torch_environment(session, torch, has_gpu or torch == "2.11")  # which conda-forge lacks
    pip(session, "install", f"torch=={torch}.*", *TEST_TOOLS, python=python)
    pip(session, "install", "--force-reinstall", "--no-deps", *toolkit_wheels(session, cuda), python=python)
    chosen = ["-m", "not cuda"] if cuda == "none" else [] if has_gpu else ["-k", BINARY_TESTS]
    options = ["-q", "-n", "auto", "--maxprocesses", "8", *chosen, *session.posargs]
    session.run(python, "-m", "pytest", *options, env=toolkit(session, cuda))
