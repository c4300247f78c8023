"""The suite's command-line options. pytest reads them too late from a conftest, and takes their values for paths."""


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("quick", "slow", "all"), help="default: quick, or all if tests are named")
    parser.addoption("--card-only", action="store_true", help="run only the tests that need a card or use one")
    parser.addoption("--exhaustive", action="store_true", help="run every parameter in the interpreter and emulator")
    parser.addoption("--schedules", type=int, default=16, help="random schedules for each back end, at least 16")
    parser.addoption("--soak-steps", type=int, default=100_000, help="how many times the soak replays each graph")
