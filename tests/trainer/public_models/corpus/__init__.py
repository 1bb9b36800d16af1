"""Models of the kinds in Keras's examples, guides and applications, on small random data.

Each public function of `applications`, `vision`, `sequences` and `tables` returns a `Training`.
"""
