//! The corpus, program generators and file-test harness that tests and benchmarks share.
