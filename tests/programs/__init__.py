"""Programs that only test, and the launcher of ranks that they share with the tests."""
