"""Where jobs run: in this machine's threads and processes, on Flink or on Dataflow."""
