"""Results for people and for CI: terminal, HTML and JUnit."""
