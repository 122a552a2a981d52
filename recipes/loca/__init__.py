"""LOCA (Đukić, Lukežič, Zavrtanik and Kristan, ICCV 2023): counting objects from a few examples, or from none."""
