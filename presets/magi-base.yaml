extends: magi
published:
  derived: true
  cache: {nearly_clean: keep}
  sources:
    nearly_clean: A base model has no second evaluation, so this has no effect
    threshold: Derived; none is published for this model. It is the 4.5B distilled preset's
