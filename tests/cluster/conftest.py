def pytest_configure(config):
    config.addinivalue_line("markers", "cluster: starts a real scheduler's servers; needs root")
