"""The ops, a module per family: public function, checks, decomposition and backward."""
