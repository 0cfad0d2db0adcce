"""The passes that only a CPU needs: they give a program its lanes, tiles and threads, and then its vectors.

scheduler.py picks one way to run each nest, from those that options.py lists and prices.py ranks. An option may copy
its inputs (staging.py), work on tiles (tiles.py) and call the micro-kernels (matmuls.py). Afterwards, vectorise.py and
reductions.py write the vector code, and rows.py fits small temporaries to it.
"""
