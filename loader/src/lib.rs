//! Loading, attaching and operating XDP programs.
