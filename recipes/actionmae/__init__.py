"""ActionMAE (Woo, Lee, Park, Nugroho and Kim, AAAI 2023): actions from any subset of sensors."""
