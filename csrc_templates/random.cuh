// One word of Philox4x32-10 (Salmon et al., 2011). The compiler merges the calls that share a counter.

__device__ __forceinline__ int philox(long long key, long long counter, long long word) {
  unsigned key0 = key, key1 = key >> 32;
  unsigned c0 = counter, c1 = counter >> 32, c2 = 0, c3 = 0;
#pragma unroll
  for (int step = 0; step < 10; ++step) {
    const unsigned long long p0 = 0xD2511F53ull * c0, p1 = 0xCD9E8D57ull * c2;
    c0 = p1 >> 32 ^ c1 ^ key0;
    c2 = p0 >> 32 ^ c3 ^ key1;
    c1 = p1;
    c3 = p0;
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return word == 0 ? c0 : word == 1 ? c1 : word == 2 ? c2 : c3;
}
