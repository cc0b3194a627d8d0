// The algorithms of codegen_kernels.py, with float32 arithmetic, int indices and no aliasing.

#define KERNEL extern "C" __global__ void
#define OUT float* __restrict__
#define IN const float* __restrict__
#define INDICES const int* __restrict__
#define GRID_X (blockIdx.x * blockDim.x + threadIdx.x)
#define GRID_Y (blockIdx.y * blockDim.y + threadIdx.y)

constexpr int TILE = 16, SIDE = 32, BINS = 256, BLOCK = 256;

KERNEL saxpy(OUT y, IN x, float a, int n) {
    int i = GRID_X;
    if (i < n) y[i] += a * x[i];
}

KERNEL gelu(OUT y, IN x, int n) {
    for (int i = GRID_X; i < n; i += gridDim.x * blockDim.x) {
        float v = x[i];
        y[i] = 0.5f * v * (1.f + tanhf(0.7978845608f * (v + 0.044715f * v * v * v)));
    }
}

KERNEL heat(OUT out, IN u, float rate, int height, int width) {
    int j = GRID_X, i = GRID_Y;
    if (0 < i && i < height - 1 && 0 < j && j < width - 1) {
        int at = i * width + j;
        float around = u[at - width] + u[at + width] + u[at - 1] + u[at + 1];
        out[at] = u[at] + rate * (around - 4 * u[at]);
    }
}

KERNEL blur(OUT out, IN image, IN weights, int height, int width, int n) {
    int j = GRID_X, i = GRID_Y;
    if (i < height && j < width) {
        int radius = n / 2;
        float total = 0;
        for (int a = 0; a < n; a++)
            for (int b = 0; b < n; b++) {
                int row = min(max(i + a - radius, 0), height - 1);
                int column = min(max(j + b - radius, 0), width - 1);
                total += weights[a * n + b] * image[row * width + column];
            }
        out[i * width + j] = total;
    }
}

KERNEL to_nhwc(OUT out, IN x, int batch, int channels, int height, int width) {
    int t = GRID_X;
    if (t < batch * channels * height * width) {
        int n = t / (channels * height * width), h = t / (channels * width) % height;
        int w = t / channels % width, c = t % channels;
        out[((n * height + h) * width + w) * channels + c] =
            x[((n * channels + c) * height + h) * width + w];
    }
}

KERNEL matmul(OUT c, IN a, IN b, int n) {
    int j = GRID_X, i = GRID_Y;
    if (i < n && j < n)
        for (int k = 0; k < n; k++) c[i * n + j] += a[i * n + k] * b[k * n + j];
}

KERNEL tiled_matmul(OUT c, IN a, IN b, int n) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int j = GRID_X, i = GRID_Y, x = threadIdx.x, y = threadIdx.y;
    float total = 0;
    for (int tile = 0; tile < n / TILE; tile++) {
        left[y][x] = a[i * n + tile * TILE + x];
        right[y][x] = b[(tile * TILE + y) * n + j];
        __syncthreads();
        for (int k = 0; k < TILE; k++) total += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[i * n + j] = total;
}

KERNEL nbody(OUT pull, IN p, int n) {
    int i = GRID_X;
    if (i < n) {
        float x = 0, y = 0, z = 0;
        for (int j = 0; j < n; j++) {
            float dx = p[4 * j] - p[4 * i];
            float dy = p[4 * j + 1] - p[4 * i + 1];
            float dz = p[4 * j + 2] - p[4 * i + 2];
            float inverse = 1.f / sqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
            float force = p[4 * j + 3] * inverse * inverse * inverse;
            x += force * dx;
            y += force * dy;
            z += force * dz;
        }
        pull[3 * i] = x;
        pull[3 * i + 1] = y;
        pull[3 * i + 2] = z;
    }
}

KERNEL spmv(OUT y, INDICES starts, INDICES columns, IN values, IN x, int n) {
    int row = GRID_X;
    if (row < n) {
        float total = 0;
        for (int k = starts[row]; k < starts[row + 1]; k++) total += values[k] * x[columns[k]];
        y[row] = total;
    }
}

KERNEL distances(OUT out, IN p, IN q, int n, int dimensions) {
    int j = GRID_X, i = GRID_Y;
    if (i < n && j < n) {
        float total = 0;
        for (int k = 0; k < dimensions; k++) {
            float gap = p[i * dimensions + k] - q[j * dimensions + k];
            total += gap * gap;
        }
        out[i * n + j] = sqrtf(total);
    }
}

KERNEL histogram(int* __restrict__ counts, IN x, int n) {
    __shared__ int own[BINS];
    for (int k = threadIdx.x; k < BINS; k += blockDim.x) own[k] = 0;
    __syncthreads();
    for (int i = GRID_X; i < n; i += gridDim.x * blockDim.x)
        atomicAdd(&own[min(int(x[i] * BINS), BINS - 1)], 1);
    __syncthreads();
    for (int k = threadIdx.x; k < BINS; k += blockDim.x) atomicAdd(&counts[k], own[k]);
}

KERNEL transpose(OUT out, IN x, int height, int width) {
    __shared__ float tile[SIDE][SIDE + 1];
    int top = blockIdx.y * SIDE, left = blockIdx.x * SIDE, lane = threadIdx.x;
    for (int k = threadIdx.y; k < SIDE; k += blockDim.y)
        tile[k][lane] = x[(top + k) * width + left + lane];
    __syncthreads();
    for (int k = threadIdx.y; k < SIDE; k += blockDim.y)
        out[(left + k) * height + top + lane] = tile[lane][k];
}

__device__ float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.7071067812f); }

KERNEL black_scholes(OUT call, IN spot, IN years, float rate, float volatility, int n) {
    int i = GRID_X;
    if (i < n) {
        float spread = volatility * sqrtf(years[i]);
        float d = (logf(spot[i]) + rate * years[i]) / spread + 0.5f * spread;
        call[i] = spot[i] * normal_cdf(d) - expf(-rate * years[i]) * normal_cdf(d - spread);
    }
}

KERNEL rms_norm(OUT y, IN x, IN gain, int width) {
    __shared__ float sums[BLOCK];
    int row = blockIdx.x, t = threadIdx.x;
    float total = 0;
    for (int j = t; j < width; j += BLOCK) total += x[row * width + j] * x[row * width + j];
    sums[t] = total;
    __syncthreads();
    for (int half = BLOCK / 2; half > 0; half /= 2) {
        if (t < half) sums[t] += sums[t + half];
        __syncthreads();
    }
    float scale = 1.f / sqrtf(sums[0] / width + 1e-6f);
    for (int j = t; j < width; j += BLOCK)
        y[row * width + j] = x[row * width + j] * scale * gain[j];
}

KERNEL resize(OUT out, IN image, float scale, int side, int old_side, int channels) {
    int j = GRID_X, i = GRID_Y;
    if (i < side && j < side) {
        int top = int(i * scale), left = int(j * scale);
        int bottom = min(top + 1, old_side - 1), right = min(left + 1, old_side - 1);
        float down = i * scale - top, across = j * scale - left;
        for (int c = 0; c < channels; c++) {
            float upper = (1 - across) * image[(top * old_side + left) * channels + c] +
                          across * image[(top * old_side + right) * channels + c];
            float lower = (1 - across) * image[(bottom * old_side + left) * channels + c] +
                          across * image[(bottom * old_side + right) * channels + c];
            out[(i * side + j) * channels + c] = (1 - down) * upper + down * lower;
        }
    }
}
