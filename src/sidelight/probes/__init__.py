"""Running a child process, and observing it with Valgrind or Flush+Reload. Private."""
