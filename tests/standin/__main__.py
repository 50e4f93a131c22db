from tests.standin import built

built()
