"""Every run's state, and what happens to it next. Events and the time go in, and actions come out: no I/O, no clock."""
