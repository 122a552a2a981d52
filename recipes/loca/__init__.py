"""Object counting, named for LOCA (Đukić et al., ICCV 2023, arXiv 2211.08217)."""
