"""An instance is charged for its work however that is reached, and behaves as without the gate."""

import pytest

from tests.project import names_of_tests
from tests.session.suites import write_suite

pytestmark = pytest.mark.long

SUITE = """
import asyncio, contextlib, copy, dataclasses, inspect, pickle, queue, threading, types
from concurrent.futures import Future, ThreadPoolExecutor

both = pytest.mark.parametrize("process", ["same", "separate"])

def work():
    return block_of(32 * MiB).numel()

class Chat:
    def __init__(self): self.greeting = "hello"
    def create(self): return work()

@dataclasses.dataclass
class Answer:
    text: str
    def upper(self): return self.text.upper()

class Engine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.api = types.SimpleNamespace(chat=Chat())
        self.workers, self.sizes = {"a": [Chat()]}, [1, 2]
        self.linear, self.pool = torch.nn.Linear(4, 4), ThreadPoolExecutor(1)

    def forward(self, x=None): return work() if x is None else self.linear(x)
    def session(self): return Chat()
    def closure(self): return lambda: work()
    def answer(self): return Answer("a"), torch.ones(2)
    def greeting_of(self, chat): return type(chat).__name__, chat.greeting
    def pair(self): return "id", self.stream()
    def submit(self): return self.pool.submit(lambda: (time.sleep(0.05), work())[1])
    def submit_failing(self): return self.pool.submit(lambda: {}["key"])

    @property
    def table(self): return work()

    def stream(self):
        try:
            sent = yield work()
        except KeyError:
            sent = yield "caught"
        return sent

    async def generate(self):
        await asyncio.sleep(0)
        return work()

    async def in_a_task(self):
        return await asyncio.create_task(self.generate())

    async def tokens(self):
        await asyncio.sleep(0)
        yield work()

    @contextlib.contextmanager
    def scope(self):
        try:
            yield
        except KeyError:
            work()

    @contextlib.asynccontextmanager
    async def async_scope(self):
        yield work()

    def in_a_thread(self):
        (thread := threading.Thread(target=lambda: (time.sleep(0.05), work()))).start()
        return thread

    def serve(self):
        self.inbox, self.outbox = queue.Queue(), queue.Queue()
        loop = lambda: [self.outbox.put(work()) for _ in iter(self.inbox.get, None)]
        threading.Thread(target=loop, daemon=True).start()

    def spin(self):
        self.stop = threading.Lock()
        self.stop.acquire()
        threading.Thread(target=self.stop.acquire, daemon=True).start()

def in_scope(engine):
    with engine.scope():
        raise KeyError

async def in_async_scope(engine):
    async with engine.async_scope(): pass

async def collect(tokens):
    return [token async for token in tokens]

def through_queues(engine):
    engine.serve()
    engine.inbox.put(1)
    engine.outbox.get()
    engine.inbox.put(None)

ROUTES = {
    "itself": lambda e: e.eval().float()(),
    "namespace": lambda e: e.api.chat.create(),
    "containers": lambda e: e.workers["a"][0].create(),
    "iterated": lambda e: [chat.create() for chats in e.workers.values() for chat in chats],
    "result": lambda e: e.session().create(),
    "closure": lambda e: e.closure()(),
    "property": lambda e: e.table,
    "generator": lambda e: list(e.stream()),
    "in a tuple": lambda e: list(e.pair()[1]),
    "coroutine": lambda e: asyncio.run(e.generate()),
    "task": lambda e: asyncio.run(e.in_a_task()),
    "async generator": lambda e: asyncio.run(collect(e.tokens())),
    "context manager": in_scope,
    "async context manager": lambda e: asyncio.run(in_async_scope(e)),
    "future": lambda e: e.submit().result(),
    "thread": lambda e: e.in_a_thread().join(),
    "queues": through_queues,
}

@pytest.fixture(scope="module", params=["same", "separate"])
def shared(request, memprofile_module):
    return memprofile_module.start(Engine, process=request.param)

@pytest.mark.parametrize("route", ROUTES)
def test_work_is_charged(shared, route):
    ROUTES[route](shared)
    block_of(64 * MiB)  # the test's own
    assert 32 * MiB <= shared.profile.activation_bytes < 33 * MiB

def test_each_call_is_one_request_however_many_steps_it_takes(shared):
    async def together():
        await asyncio.gather(*(shared.generate() for _ in range(3)))

    asyncio.run(together())
    list(shared.eval().stream()), list(shared.parameters())
    assert shared.profile.requests.count == 4

def test_results_keep_their_types(shared):
    assert shared.eval() is shared and isinstance(shared, Engine)
    assert isinstance(shared.api.chat, Chat) and shared.api.chat is shared.api.chat
    assert not callable(shared.api.chat)
    assert type(shared.sizes) is list
    assert [type(value) for value in shared.answer()] == [Answer, torch.Tensor]
    assert inspect.isgenerator(shared.stream()) and inspect.isasyncgen(shared.tokens())
    assert type(future := shared.submit()) is Future and future.result() == 32 * MiB
    assert inspect.iscoroutine(coroutine := shared.generate())
    assert asyncio.run(coroutine) == 32 * MiB
    with pytest.raises(KeyError):
        shared.submit_failing().result()

def test_generators_take_what_is_sent_and_thrown(shared):
    stream = shared.stream()
    next(stream)
    assert stream.throw(KeyError()) == "caught"
    with pytest.raises(StopIteration, match="sent"):
        stream.send("sent")

def test_parts_can_be_changed_copied_and_passed_back(shared):
    chat = shared.session()
    chat.greeting = "hi"
    assert shared.greeting_of(chat) == ("Chat", "hi")
    for twin in (copy.deepcopy(chat), pickle.loads(pickle.dumps(chat))):
        assert (type(twin), twin.greeting) == (Chat, "hi")

@both
def test_a_result_outlives_its_instance(memprofile, process):
    with memprofile.start(Engine, process=process) as engine:
        chat, unfinished = engine.session(), engine.stream()
        next(unfinished)
    assert chat.greeting == "hello"
    unfinished.close()

def test_a_running_thread_does_not_take_the_tests_tensors(memprofile):
    engine = memprofile.start(Engine)
    engine.spin()
    block_of(64 * MiB)
    assert engine.profile.peak_bytes < MiB
    engine.run(lambda it: it.stop.release())

def test_a_returned_object_keeps_methods_that_a_handle_has_too(memprofile):
    kind = type("Runner", (torch.nn.Module,), {"run": lambda self: work()})
    engine = memprofile.start(kind)
    assert engine.eval().run() == 32 * MiB == engine.profile.activation_bytes

@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", ["trace", "script", "export", "compile", "deepcopy", "nested"])
def test_torch_takes_a_handle_for_its_model(memprofile, tool):
    layers = lambda: torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    model, x = memprofile.start(layers).eval(), torch.rand(2, 4)
    made = {
        "trace": lambda: torch.jit.trace(model, x),
        "script": lambda: torch.jit.script(model),
        "export": lambda: torch.export.export(model, (x,)).module(),
        "compile": lambda: torch.compile(model, backend="eager", fullgraph=True),
        "deepcopy": lambda: copy.deepcopy(model),
        "nested": lambda: torch.nn.Sequential(model).eval(),
    }[tool]()
    assert torch.equal(made(x), model(x))
    assert len(model) == len(list(model.parameters())) // 2 == 4

@both
def test_an_instance_that_holds_anothers_handle_is_not_charged_for_it(memprofile, process):
    draft, outer = memprofile.start(Encoder, process=process), torch.nn.Identity()
    outer.draft = draft
    for build in (lambda: outer, lambda: types.SimpleNamespace(draft=draft)):
        assert memprofile.start(build).profile.weights_bytes == 0

def test_a_fork_that_lives_on_does_not_hold_a_separate_instance_open(memprofile):
    engine, (waiting, done) = memprofile.start(list, process="separate"), os.pipe()
    if (child := os.fork()) == 0:
        os.read(waiting, 1)
        os._exit(0)
    engine.close()
    os.write(done, b".")
    os.waitpid(child, 0)
    assert engine.profile.teardown.survivors == ()

@pytest.fixture
def outputs():
    return []

def test_outputs_that_a_fixture_collects_are_no_leak(memprofile, outputs):
    engine = memprofile.start(Engine)
    outputs += [engine.run(lambda _: block_of(MiB)) for _ in range(20)]
"""


@pytest.fixture(scope="module")
def run(module_project):
    write_suite(module_project, SUITE)
    return module_project.check("-rA", "--tb=short", "--show-capture=no")


@pytest.mark.parametrize("name", names_of_tests(SUITE))
def test_inside_the_gate(run, name):
    assert run.passed(name)


def test_nothing_is_left_when_the_shared_instances_close(run):
    assert run.status == 0
