"""ActionMAE (Woo, Lee, Park, Nugroho and Kim, AAAI 2023): recognising actions from whichever sensors are present."""
