"""The libraries that size a pool of threads, one row each.

A launch, a pool's workers, `check`'s remedies and `numalaunch.place` all read this table, and a test keeps
docs/libraries.md equal to it.

Two knobs are left out on purpose. NUMBA_NUM_THREADS makes the common `numba.set_num_threads(os.cpu_count())` raise,
and PYTHON_CPU_COUNT breaks code that builds a mask from `os.cpu_count()`.
"""

from enum import Enum
from typing import NamedTuple

OPENMP = "OMP_NUM_THREADS"


class Value(Enum):
    """What a library's variable is set to."""

    OPENMP = "OpenMP's count"
    # Its library follows OpenMP's count while the variable is unset, so ours must yield to the user's OpenMP count.
    FOLLOWER = "follows OpenMP's count"
    CORES = "one for each core"
    # Its library takes SMT siblings too by default, and a count of cores could make it slower.
    CPUS = "one for each CPU"
    KEEP_MASK = "0, in a narrowed mask"
    NOTHING = "none"


class Scope(Enum):
    """Which programs the variable is safe for."""

    ANY_PROGRAM = "any program"
    WHERE_FOUND = "a program that names it or has it installed"
    OWN_PROGRAMS = "only its own programs"


class Reads(Enum):
    """When a library reads its variable, which decides whether `numalaunch.place` can come too late for it."""

    ONCE = "once"
    FOR_EACH_MODEL = "for each model"
    FOR_EACH_USE = "for each use"


class Checked(Enum):
    """How a row is known to be right."""

    RAN = "ran"
    FROM_SOURCE = "from source"


class Calls(NamedTuple):
    """The functions of a Python module that read and change the size of a loaded pool."""

    module: str
    get: str
    set: str


class Library(NamedTuple):
    name: str
    variable: str
    value: Value
    checked: Checked
    scope: Scope = Scope.ANY_PROGRAM
    # It is installed if one of these distributions is, and started by these programs and modules.
    packages: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    # It is loaded if the path of a mapped file holds one of these texts, or if this Python module has been imported.
    files: tuple[str, ...] = ()
    module: str = ""
    reads: Reads = Reads.ONCE
    # Whether it looks in `os.environ`, from which the hook hides the other counts.
    reads_in_python: bool = False
    # The variable that it reads while its own is unset.
    fallback: str = ""
    # The highest count that it takes, and the variable with which a user changes that.
    limit: int = 0
    limit_variable: str = ""
    # A default that it keeps low on purpose. A count may lower that, and never raises it.
    low_default: int = 0
    # The first release that reads the variable, and what to tell the user of one that does not. {} is the count.
    first_release: tuple[int, ...] = ()
    by_hand: str = ""
    # Whether, without a count, it starts a thread for each core of the host, whatever its mask.
    ignores_mask: bool = False
    # Whether, with one thread, it leaves the top of glibc's heap free after each job. glibc then gives that memory
    # back, and the next job faults it in again, which costs more than the lower count gains.
    churns_heap_alone: bool = False
    # How a loaded pool is resized: by threadpoolctl, which calls it by this name, or by its own calls.
    threadpoolctl: str = ""
    calls: Calls | None = None

    @property
    def takes_count(self) -> bool:
        return self.value not in (Value.KEEP_MASK, Value.NOTHING)

    def is_mapped(self, maps: str) -> bool:
        """Return whether the text of a process's /proc/PID/maps shows this library."""
        return any(part in maps for part in self.files)


_RAN = Checked.RAN
_FROM_SOURCE = Checked.FROM_SOURCE

# fmt: off
LIBRARIES = (
    Library("OpenMP", OPENMP, Value.OPENMP, _RAN,
            files=("libgomp", "libiomp", "libomp"), threadpoolctl="openmp"),
    Library("MKL", "MKL_NUM_THREADS", Value.FOLLOWER, _FROM_SOURCE,
            packages=("mkl",), files=("libmkl",), threadpoolctl="mkl"),
    # PyTorch prefers MKL's count to OpenMP's.
    Library("PyTorch", "MKL_NUM_THREADS", Value.FOLLOWER, _RAN,
            packages=("torch",), files=("libtorch",), calls=Calls("torch", "get_num_threads", "set_num_threads")),
    Library("OpenBLAS", "OPENBLAS_NUM_THREADS", Value.FOLLOWER, _RAN,
            packages=("numpy", "scipy"), files=("openblas",), threadpoolctl="openblas"),
    Library("BLIS", "BLIS_NUM_THREADS", Value.FOLLOWER, _FROM_SOURCE,
            files=("libblis",), threadpoolctl="blis"),
    Library("NumExpr", "NUMEXPR_NUM_THREADS", Value.FOLLOWER, _FROM_SOURCE,
            packages=("numexpr",), files=("/numexpr/",), reads_in_python=True,
            limit=64, limit_variable="NUMEXPR_MAX_THREADS",
            calls=Calls("numexpr", "get_num_threads", "set_num_threads")),
    Library("Rayon", "RAYON_NUM_THREADS", Value.CORES, _RAN,
            packages=("tokenizers",), files=("/tokenizers/",), reads=Reads.FOR_EACH_MODEL),
    Library("ONNX Runtime", "ORT_INTRA_OP_NUM_THREADS", Value.CORES, _RAN,
            packages=("onnxruntime", "onnxruntime_gpu", "onnxruntime_openvino"), files=("onnxruntime",),
            reads=Reads.FOR_EACH_MODEL, first_release=(1, 29), ignores_mask=True,
            by_hand="upgrade to 1.29 or later, or set intra_op_num_threads={} in the program"),
    Library("TensorFlow", "TF_NUM_INTRAOP_THREADS", Value.CORES, _FROM_SOURCE,
            packages=("tensorflow", "tensorflow_cpu"), files=("libtensorflow",), reads=Reads.FOR_EACH_MODEL),
    Library("TensorFlow's scheduler", "TF_NUM_INTEROP_THREADS", Value.CORES, _FROM_SOURCE,
            packages=("tensorflow", "tensorflow_cpu")),
    Library("llama.cpp", "LLAMA_ARG_THREADS", Value.CORES, _RAN),
    Library("JAX", "PJRT_NPROC", Value.CORES, _RAN,
            packages=("jaxlib",), files=("/jaxlib/",), reads=Reads.FOR_EACH_MODEL, fallback="NPROC"),
    Library("joblib", "LOKY_MAX_CPU_COUNT", Value.CPUS, _RAN,
            packages=("joblib",), module="joblib", reads=Reads.FOR_EACH_USE, reads_in_python=True),
    # These two see the mask and the quota by themselves, but not a worker's part of them.
    Library("OpenCV", "OPENCV_FOR_THREADS_NUM", Value.CPUS, _RAN,
            packages=("opencv_python", "opencv_python_headless", "opencv_contrib_python"),
            files=("/cv2/", "/cv2.", "libopencv_core"), module="cv2", churns_heap_alone=True,
            calls=Calls("cv2", "getNumThreads", "setNumThreads")),
    Library("polars", "POLARS_MAX_THREADS", Value.CPUS, _RAN,
            packages=("polars",), files=("/polars/", "/_polars_runtime")),
    Library("docling", "DOCLING_NUM_THREADS", Value.FOLLOWER, _FROM_SOURCE,
            packages=("docling", "docling_slim"), files=("/docling_parse/",), module="docling",
            reads=Reads.FOR_EACH_MODEL, reads_in_python=True),
    # Without the variable it takes 4 threads, whatever its mask and its quota.
    Library("CTranslate2", OPENMP, Value.OPENMP, _RAN,
            packages=("ctranslate2",), files=("libctranslate2",), reads=Reads.FOR_EACH_MODEL),
    Library("Dynamo", "DYN_RUNTIME_NUM_WORKER_THREADS", Value.CPUS, _FROM_SOURCE,
            packages=("ai_dynamo_runtime",), files=("/dynamo/_core",)),
    # It asks OpenMP for 4 threads by number. The variable caps every other OpenMP library too, and `nproc`.
    Library("Tesseract", "OMP_THREAD_LIMIT", Value.CORES, _FROM_SOURCE, Scope.OWN_PROGRAMS,
            packages=("pytesseract", "tesserocr"), programs=("tesseract",), files=("libtesseract",), low_default=4,
            by_hand="set OMP_THREAD_LIMIT={}, which also caps every other OpenMP library"),
    # It runs several models at once, and gives each 2 threads so that they do not contend.
    Library("immich", "MACHINE_LEARNING_MODEL_INTRA_OP_THREADS", Value.CORES, _FROM_SOURCE,
            packages=("immich_ml",), module="immich_ml", reads_in_python=True, low_default=2),
    Library("PaddleX", "PADDLE_PDX_CPU_NUM_THREADS", Value.CORES, _FROM_SOURCE,
            packages=("paddlex",), files=("libpaddle",), module="paddlex",
            reads=Reads.FOR_EACH_MODEL, reads_in_python=True),
    # Unless told, it clears a narrowed mask. In a whole mask it binds each worker near its GPU, which 0 would end.
    Library("TensorRT-LLM", "TLLM_NUMA_AWARE_WORKER_AFFINITY", Value.KEEP_MASK, _FROM_SOURCE, Scope.WHERE_FOUND,
            packages=("tensorrt_llm",), programs=("trtllm", "tensorrt_llm"), files=("libtensorrt_llm",),
            reads=Reads.FOR_EACH_MODEL),
    Library("OpenVINO", "", Value.NOTHING, _FROM_SOURCE,
            packages=("openvino",), files=("libopenvino",), reads=Reads.FOR_EACH_MODEL,
            by_hand="give it CPUs of its own, pass --pin always, "
                    "or set INFERENCE_NUM_THREADS to {} in the program's compile_model"),
)
# fmt: on

COUNT_VARIABLES = frozenset(library.variable for library in LIBRARIES if library.takes_count)
FOLLOWERS = frozenset(library.variable for library in LIBRARIES if library.value is Value.FOLLOWER)
READ_IN_PYTHON = frozenset(library.variable for library in LIBRARIES if library.reads_in_python)


def variables_of_loaded(maps: str) -> tuple[str, ...]:
    """Return the counts that the libraries in a process's /proc/PID/maps obey before OpenMP's, or in its place."""
    loaded = (library for library in LIBRARIES if library.takes_count and library.is_mapped(maps))
    return tuple(dict.fromkeys(library.variable for library in loaded if library.variable != OPENMP))
