class Search:
    @classmethod
    def of(cls, shop):
        return None
