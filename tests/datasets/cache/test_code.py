"""The fingerprint of the user's code changes when its results may, and not because it has run."""

import re

import pytest
import torch

from voxfeed.datasets.cache.changes import observed
from voxfeed.datasets.cache.code import code_state

PRELUDE = "import collections, dataclasses, functools, itertools, logging, operator, threading, torch, numpy as np\n"


def defined(source):
    namespace = {"__name__": "__main__"}
    exec(PRELUDE + "torch.manual_seed(0)\n" + source, namespace)
    return namespace["f"]


def digest(code):
    return code_state([code]).digest


MODULE = "import types\nm = types.ModuleType('settings'); m.K, m.L = N, 0\n"
CASES = {
    "body": "def f(x): return x + N",
    "nested": "def f(x): return [v + N for v in [x]]",
    "default": "def f(x, k=N): return x + k",
    "keyword default": "def f(x, *, k=N): return x + k",
    "global": "K = N\ndef f(x): return x + K",
    "helper": "def g(x): return x + N\ndef f(x): return g(x) if x else f(1)",
    "cached helper": "@functools.lru_cache\ndef g(x): return x + N\ndef f(x): return g(x)",
    "closure": "f = (lambda k: lambda x: x + k)(N)",
    "partial": "f = functools.partial(operator.add, N)",
    "itemgetter": "g = operator.itemgetter(N)\nf = lambda x: g('abcd')",
    "array": "a = np.zeros(10**6); a[-1] = N\nf = lambda x: a[x]",
    "strided array": "a = np.zeros((9, 9)).T; a[3, 4] = N\nf = lambda x: a[x]",
    "set": "s = {'a', 'b', N}\nf = lambda x: x in s",
    "frame": "import pandas\nt = pandas.DataFrame({'a': [1, N], 'b': ['x', 'y']})\nf = lambda x: t.iloc[x]['a']",
    "slots": "@dataclasses.dataclass(slots=True)\nclass C: k: int\nc = C(N)\nf = lambda x: c.k",
    "class attribute": "class C:\n k = N\n def __call__(self, x): return self.k\nf = C()",
    "property": "K = N\nclass C:\n k = property(lambda self: K)\n def __call__(self, x): return self.k\nf = C()",
    "bound method": "class C:\n def go(self, x): return N\nf = C().go",
    "setter": "class C:\n def put(self, k): self.k = k\n def __call__(self, x): return self.k\nf = C(); f.put(N)",
    "weight": "m = torch.nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last); m.weight.data[1, 0, 2, 1] = N\n"
    "f = lambda x: m(torch.ones(1, 2, 3, 3))",
    "bfloat16 buffer": "m = torch.nn.BatchNorm1d(2).bfloat16().eval(); m.running_var[0] = N\nf = lambda x: m.to('cpu')",
    "layer setting": "m = torch.nn.Sequential(torch.nn.LeakyReLU(N))\nf = lambda x: m(torch.ones(1))",
    "hook": "m = torch.nn.ReLU(); m.register_forward_hook(lambda *a: a[2] + N)\nf = lambda x: m(torch.ones(1))",
    "moved model": "m = torch.nn.Linear(1, 1); m.bias.data[0] = N\ndef f(x):\n global m\n m = m.to('cpu')",
    "decorated": "@torch.no_grad()\ndef f(x): return x + N",
    "monai": "from monai.transforms import Compose, RandFlip, ShiftIntensity\n"
    "t = Compose([ShiftIntensity(N), RandFlip(0.5)])\nf = lambda x: t(torch.ones(1, 2, 2))",
    "transform": "import voxfeed as vf\nt = vf.Scale(N)\nf = lambda x: t(vf.open(np.ones((2, 2)))).read()",
    "traced": "m = torch.nn.Linear(1, 1); m.bias.data[0] = N\nm = torch.jit.trace(m, torch.ones(1))\n"
    "f = lambda x: m(torch.ones(1))",
    "torchio": "import torchio as tio\nt = tio.Compose([tio.RandomFlip(), tio.RandomNoise(std=N)])\n"
    "f = lambda x: t(torch.ones(1, 2, 2, 2))",
    "function attribute": "def f(x): return f.k\nf.k = N",
    "method named later": "K = N\nclass C:\n def go(self): return K\nc = C()\ndef g(o): return o.go()\n"
    "f = lambda x: c and g(c)",
    "method by getattr": "K = N\nclass C:\n def a(self): return K\n"
    " def __call__(self, x): return getattr(self, 'a')()\nf = C()",
    "operator": "K = N\nclass C:\n def __rmul__(self, x): return K\nc = C()\nf = lambda x: x * c",
    "constructor": "K = N\nclass C:\n def __init__(self, k=K): self.k = k\nf = lambda x: C().k",
    "namesake of a setter": "class C:\n def load(self, k): self.k = k\n"
    " def __call__(self, x): return np.load and self.k\nf = C(); f.load(N)",
    "default filled in": "class C:\n def __init__(self, k=None): self.k = k\n"
    " def __call__(self, x):\n  if self.k is None: self.k = x\nf = C(N)",
    "converted": "class C:\n def __call__(self, x): self.k = float(self.k)\nf = C(); f.k = N + 0.5",
    "vectorized": "g = np.vectorize(lambda v: v + N)\nf = lambda x: g(x)",
    "picture": "from PIL import Image\nm = Image.new('L', (3, 3), N)\nf = lambda x: m.size",
    "keys": "k = {N: 1}.keys()\nf = lambda x: x in k",
    "numba": "import numba\nK = N\ng = numba.njit(lambda x: x + K)\nf = lambda x: g",
    "compiled": "m = torch.nn.Linear(1, 1); m.bias.data[0] = N\nm = torch.compile(m, backend='eager')\n"
    "f = lambda x: m(torch.ones(1))",
    "lazy model": "class C:\n m = None\n def __call__(self, x):\n  if self.m is None:\n"
    "   self.m = torch.nn.Linear(N, 1)\n   self.m.eval()\nf = C()",
    "counter as a parameter": "@dataclasses.dataclass\nclass C:\n n: int\n def go(self, x):\n  self.n += 1\n"
    "  return N\nf = C(0).go",
    "list of calls": "calls = []\ndef f(x):\n calls.append(x)\n return N",
    "global counter": "n = 0\ndef f(x):\n global n\n n += 1\n return N",
    "nonlocal counter": "def make(n=0):\n def f(x):\n  nonlocal n\n  n += 1\n  return N\n return f\nf = make()",
    "counter beside a setting": "s = {'n': 0, 'k': N}\ndef f(x):\n s['n'] += 1\n return s['k']",
    "counter in a list": "n = [0]\ndef f(x):\n n[0] += len([x])\n return N",
    "counter as default": "def f(x, n=collections.Counter()):\n n[x] += 1\n return N",
    "counter in a partial": "def g(n, x):\n n.append(x)\n return N\nf = functools.partial(g, [])",
    "counter on the function": "def f(x):\n f.n += 1\n return N\nf.n = 0",
    "counter on the class": "class C:\n n = 0\n def __call__(self, x):\n  C.n += 1\n  return N\nf = C()",
    "counter on type(self)": "class C:\n n = 0\n def __call__(self, x):\n  type(self).n += 1\n  return N\nf = C()",
    "counter seen first": "n = []\ndef g(): n.append(1)\ndef f(x):\n len(n); g()\n return N",
    "counter object": "class C:\n n = 0\n def tick(self): self.n += 1\nc = C()\ndef f(x):\n c.tick()\n return N",
    "counter in a module": "class M(torch.nn.Module):\n n = 0\n"
    " def forward(self, x):\n  self.n += 1\n  return N\nf = M()",
    "iterator and lock": "c, lock, log = itertools.count(), threading.Lock(), logging.getLogger('a')\n"
    "def f(x):\n with lock: log.debug(next(c))\n return N",
    "generator": "r = np.random.default_rng(), np.random.RandomState(), torch.Generator()\n"
    "f = lambda x: r[0].random() + r[1].rand() + torch.rand(1, generator=r[2]) + N",
    "options filled in": "class C:\n def __call__(self, x): self.o.setdefault('b', 0)\nf = C(); f.o = {'a': N}",
    "options updated": "o = {'a': N}\ndef f(x): o.update(last=x)",
    "option taken": "o = {'b': 0, 'a': N}\ndef f(x): o.pop('a', None)",
    "table with entries": "t = {5: N}\ndef f(x): t[x] = x",
    "list with entries": "t = [N]\ndef f(x): t.append(x)",
    "long table": "t = dict.fromkeys(range(9, 999), N)\ndef f(x): t[x] = [x]",
    "long list": "t = [N] * 999\ndef f(x): t[x] = 'x'",
    "set of calls": "s = {N + 5}\ndef f(x): s.add(x)",
    "global default": "K = N\ndef f(x):\n global K\n if x: K = 7",
    "new global": "def f(x):\n global K\n K = x + N",
    "attribute default": "class C:\n def __call__(self, x):\n  if x: self.k = 7\nf = C(); f.k = N",
    "written array": "a = np.full(4, N)\ndef f(x): a[x] += 1",
    "large buffer": "a = np.full(10**5, N)\ndef f(x): a[:] = x",
    "log made by a call": "class C:\n def __call__(self, x): vars(self).setdefault('log', []).append(N)\nf = C()",
    "named Generator": "class Generator(torch.nn.Linear): pass\ng = Generator(1, 1); g.bias.data[0] = N\n"
    "f = lambda x: g",
    "own iterator": "class C:\n def __iter__(self): return self\n def __next__(self): return self.k\n"
    "c = C(); c.k = N\nf = lambda x: next(c)",
    "assigned cached property": "class C:\n k = functools.cached_property(lambda self: 0)\n"
    "c = C(); c.k = N\nf = lambda x: c.k",
    "held class": "K = N\nclass C:\n def __init__(self): self.k = K\nf = functools.partial(lambda c, x: c().k, C)",
    "module as an attribute": MODULE + "class C:\n def __call__(self, x): return self.m.K\nf = C(); f.m = m",
    "module in a partial": MODULE + "f = functools.partial(lambda m, x: m.K, m)",
    "module as a default": MODULE + "def f(x, m=m): return m.K",
    "module handed to a helper": MODULE + "def g(c): return c.K\nf = lambda x: g(m) + m.L",
    "module handed to a library": MODULE + "f = lambda x: '{.K}'.format(m)",
    "module searched by text": MODULE + "f = lambda x: getattr(m, 'k'.upper()) + m.L",
    "counter in a module of settings": MODULE + "def f(x):\n m.L += 1\n return m.K",
    "lazy attributes": "class C:\n def __init__(self): self.memo, self.m, self.k = {}, None, N\n"
    " @functools.cached_property\n def table(self): return np.ones(3)\n"
    " def __call__(self, x):\n  self.m = self.m or torch.nn.ReLU()\n"
    "  self.memo[x] = self.table\n  return self.k\nf = C()",
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_only_a_real_change_counts(source):
    if "jit.trace" in source and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    code, same, other = (defined(re.sub(r"\bN\b", number, source)) for number in "112")
    state = code_state([code])
    before = state.digest
    assert before == digest(same)
    assert before != digest(other)
    for argument in (0, 1):
        with observed([code]):
            code(argument)
    assert before == digest(code)


def test_drawing_is_noticed():
    assert code_state([defined("f = lambda x: np.random.normal()")]).draws
    assert not code_state([defined("f = lambda x: np.sqrt(x)")]).draws
