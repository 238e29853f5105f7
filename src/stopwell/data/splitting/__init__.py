"""Row keys, and the seeded splits and folds that follow from them."""
