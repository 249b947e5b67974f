//! Rewriting a whole object, so that the stock driver takes it and needs fewer words for it.
